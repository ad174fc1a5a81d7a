"""Batches of columns on a device, and their way from and to Arrow."""
