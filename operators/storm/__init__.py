"""Bolts for code that was written for Storm."""
