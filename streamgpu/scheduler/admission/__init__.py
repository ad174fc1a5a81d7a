"""Which waiting job starts, and on which shares of which devices. The cluster's master and the simulator drive it."""

from streamgpu.scheduler.admission.orders import ADMISSIONS, DEFAULT_ADMISSION
from streamgpu.scheduler.admission.packing import PACKINGS
from streamgpu.scheduler.admission.queue import Queue
from streamgpu.scheduler.admission.tickets import Displace, Grant, Need, Start, Ticket, Waiting

__all__ = [
    "ADMISSIONS",
    "DEFAULT_ADMISSION",
    "PACKINGS",
    "Displace",
    "Grant",
    "Need",
    "Queue",
    "Start",
    "Ticket",
    "Waiting",
]
