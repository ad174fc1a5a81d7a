"""A stable partition of rows among buckets."""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.primitives.sort import SORT_KERNELS, digit_bits, sort_by_digit


@kernel
def find_bucket_ends(buckets: int, rows: int, bucket_of: Longs, order: Longs, ends: Longs) -> None:
    for bucket in range(thread_index(), buckets, thread_count()):
        low, high = 0, rows
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if bucket_of[order[middle]] <= bucket else (low, middle)
        ends[bucket] = low


def partition_kernels(on_gpu: bool) -> list[Kernel]:
    return [*SORT_KERNELS, *[find_bucket_ends] * on_gpu]


def group_rows(bucket_of: Buffer, rows: int, buckets: int, stream: DeviceStream) -> tuple[Buffer, list[int]]:
    """Return the rows' indices by bucket and then in order, and where each bucket ends. Waits for the stream."""
    if not stream.device.is_gpu:
        order, ends = sort_by_digit(None, rows, (bucket_of, 1, 0, 0, -1), buckets, stream)
        return order, stream.read(ends)[:buckets]
    bits, sorted_so_far = digit_bits(stream), None
    mask = (1 << bits) - 1
    for shift in range(0, (buckets - 1).bit_length() or 1, bits):
        digits = min((buckets - 1) >> shift, mask) + 1
        order = sorted_so_far = sort_by_digit(sorted_so_far, rows, (bucket_of, 1, 0, shift, mask), digits, stream)[0]
    ends = stream.allocate(8 * buckets)
    stream.launch(find_bucket_ends, buckets, buckets, rows, bucket_of, order, ends)
    return order, stream.read(ends)
