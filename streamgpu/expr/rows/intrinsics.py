# mypy: disable-error-code="empty-body"
"""What Python cannot say so that both machines agree, or not without a branch."""

from streamgpu.kernels.lang import intrinsic

_lowered = intrinsic("streamgpu.expr.rows.lowering")


@_lowered
def choose(condition: bool, chosen: int, other: int) -> int:
    """A conditional with no branch. Numba's time to compile grows faster than a function's count of branches."""


@_lowered
def choose_float(condition: bool, chosen: float, other: float) -> float:
    """See `choose`."""


@_lowered
def first_fault(earlier: int, later: int) -> int:
    """`earlier`, unless it is 0."""


@_lowered
def floor(value: float) -> float:
    """A float, where `math.floor` gives an int."""


@_lowered
def ceil(value: float) -> float:
    """A float, where `math.ceil` gives an int."""


@_lowered
def rint(value: float) -> float:
    """The nearest whole number, and the even one in a tie."""


@_lowered
def fmod(left: float, right: float) -> float:
    """The exact remainder, with the sign of `left`."""


@_lowered
def to_float32(value: float) -> float:
    """The nearest value that a float32 holds."""
