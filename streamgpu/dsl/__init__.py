"""Topology and Stream: what users build jobs with."""
