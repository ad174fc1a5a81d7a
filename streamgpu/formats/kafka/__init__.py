"""Kafka's record batches, read and built in kernels on the host."""
