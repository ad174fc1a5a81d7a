"""Bolts that do heavy arithmetic on vectors."""
