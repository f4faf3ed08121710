"""On several nodes, which are namespaces of one machine."""
