"""Tasks, channels and the threads that step them."""
