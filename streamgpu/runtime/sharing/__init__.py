"""Several jobs in one process: their terms, their turns on each device, and their memory."""
