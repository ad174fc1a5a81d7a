"""CSV to columns and back."""
