"""Scan, compaction, partition and sort, on any device.

Each is a function of buffers and a stream. Its kernel is one loop on the CPU. On a GPU, blocks take tiles of the input
and their threads cooperate, unless there is so little that one thread is done sooner. None waits between launches.
"""
