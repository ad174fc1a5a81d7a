"""Parquet to columns and back."""
