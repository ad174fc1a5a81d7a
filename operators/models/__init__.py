"""Scoring rows with a user's model."""
