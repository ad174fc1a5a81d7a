"""The dashboard, health checks, metrics and JSON API of running jobs."""
