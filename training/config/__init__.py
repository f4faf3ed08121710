"""From a job's keys to its `Settings`."""
