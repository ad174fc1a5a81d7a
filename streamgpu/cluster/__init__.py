"""Runs jobs on Ray, with Arrow Flight between workers. Nothing imports this unless a cluster is asked for."""
