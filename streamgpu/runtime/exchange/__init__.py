"""How batches, watermarks and barriers get from one task to another.

A sender's `Partitioner` puts them in an `Outlet`, which has a channel to each receiver, and the receiver's `InputGate`
takes them out. `Wiring` connects them.
"""
