"""Users' bolts that work on columns where they lie."""
