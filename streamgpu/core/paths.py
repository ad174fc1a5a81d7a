"""Paths that must mean the same in another process."""


class LocalPath(str):
    """A path that a built-in step was given. Shipped to a cluster, a relative one is joined to the client's folder."""

    __slots__ = ()
