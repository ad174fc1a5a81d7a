"""The fluent calls for joins and for operators on sequences of rows. `self` is of the class that inherits each."""


class Joining:
    """Methods of `Stream`."""


class KeyedJoining:
    """Methods of `KeyedStream`."""


class WindowedJoining:
    """Methods of `WindowedStream`."""
