"""From a job's settings to a loaded engine."""
