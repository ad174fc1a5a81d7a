"""Reads text a word at a time on a GPU, in fewer instructions than `load8` can."""

# mypy: disable-error-code="empty-body"

from streamgpu.kernels.lang import Bytes, intrinsic


@intrinsic("streamgpu.formats.json.staged_words_ir")
def word_at(text: Bytes, at: int) -> int:
    """The 8 bytes from `at`. `text` must be aligned to 4, and 12 bytes from `at` must lie within it."""
