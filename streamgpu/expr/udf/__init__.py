"""Users' scalar functions, rewritten in the kernel language with the checks that expressions have."""
