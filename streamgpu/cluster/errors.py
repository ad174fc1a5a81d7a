"""The error of a cluster itself, as against one of a job on it."""

from streamgpu.core.errors import StreamError


class ClusterError(StreamError):
    """A cluster cannot be reached or started, refuses this client, or cannot do what was asked."""
