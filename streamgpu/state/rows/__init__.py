"""Whole rows kept on a device, and the few primitives from which joins and ordered operators are composed.

Every kernel here is driven by a table of columns, so a new schema compiles nothing.
"""
