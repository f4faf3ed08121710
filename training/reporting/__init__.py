"""The log, the trackers, timelines and warnings."""
