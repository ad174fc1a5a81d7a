"""Simulators. They make up clusters and work, and call the same policies as the runtime."""
