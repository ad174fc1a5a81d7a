"""Protobuf to columns and back, through the protobuf library."""
