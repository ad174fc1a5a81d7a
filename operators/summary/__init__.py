"""Every aggregate in every kind of window, composed from the hash table that `aggregate.py` uses.

A `Recipe` turns one aggregate into accumulators that the table has, a `Tally` holds them, and each kind of window
decides when a group's records are moved, read and removed.
"""
