"""How a spout is read. The files, in the order that a chunk meets them:

- `partitions.py` lists, opens and closes the partitions, and knows their positions.
- `poller.py` chooses which partition is read next and when, and `sizer.py` how much of it.
- `boundaries.py` holds a barrier back until the spouts of a transaction log are between two transactions.
- `decoder.py` turns a chunk into columns, sets bad records aside, and gives rows their event time.
- `reorder_buffer.py` puts the chunks, which were decoded in parallel, back in the order that they were read.
- `watermarks.py` computes the watermark from the chunks in that order.

A `SourceReader` holds these objects for one spout on one worker, and the spout's `SpoutTask`s drive it.
The executor reaches a worker's readers through its `SourceManager`.
"""
