"""Records a batch's host code once, and replays it: as one native call on the CPU, and as one graph on CUDA.

- `replayer.py` decides when to record, replays, and hands a batch that fails a check back to the code.
- `tracing.py` runs the code on stand-ins for counts and buffers, and so makes a `Recording`.
- `signature.py` takes the code's inputs apart into words, and puts its result together from words.
"""
