"""A mixture of experts: a router, the experts that it chooses among, and perhaps a shared one."""
