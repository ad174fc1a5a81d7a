"""The fluent calls for vectors and models. `self` is of the class that inherits each."""


class Scoring:
    """Methods of `Stream`."""


class KeyedScoring:
    """Methods of `KeyedStream`."""
