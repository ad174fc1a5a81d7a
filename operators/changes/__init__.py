"""Where an updating stream begins, and where it meets users' code."""
