"""A job's settings, its step, its loop and its reports."""
