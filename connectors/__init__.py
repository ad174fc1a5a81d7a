"""Spouts and sinks."""
