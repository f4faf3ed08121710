"""Measures the devices and the links."""
