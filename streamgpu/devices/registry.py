"""Finds a device by the name that users write."""

from streamgpu.core.errors import DeviceError
from streamgpu.devices.base import Device
from streamgpu.devices.cpu import CPU


def get_device(name: str) -> Device:
    if name != "cpu":
        raise DeviceError(f'there is no device "{name}"')
    return CPU
