"""Expressions, their types and their kernel source."""
