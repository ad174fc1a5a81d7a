"""Ready-made jobs, which are also the examples."""
