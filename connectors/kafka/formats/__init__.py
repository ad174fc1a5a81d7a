"""The formats of a message's value."""
