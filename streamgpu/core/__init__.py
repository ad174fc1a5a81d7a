"""What users implement and what every layer shares: spouts, bolts, sinks, groupings, time and errors."""
