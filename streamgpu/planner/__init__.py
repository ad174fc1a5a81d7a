"""From a topology's graph to stages, exchanges and devices."""
