"""Checkpoints: what they hold, their format, and the store that keeps them."""
