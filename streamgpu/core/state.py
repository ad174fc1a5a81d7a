"""The state that a user's bolt keeps through checkpoints."""

from typing import Protocol


class State(Protocol):
    """`ctx.state`."""
