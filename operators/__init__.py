"""The built-in bolts. They are reached through `Stream`'s methods."""
