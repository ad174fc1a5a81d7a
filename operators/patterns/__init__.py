"""Pattern matching over each key's rows, as SQL's MATCH_RECOGNIZE. docs/patterns.md has its meaning."""
