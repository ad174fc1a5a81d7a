"""The built-in bolts. They are reached through `Stream`'s methods, so none is public yet."""

__all__: list[str] = []
