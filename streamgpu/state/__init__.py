"""Keyed tables and the hashing that places keys."""
