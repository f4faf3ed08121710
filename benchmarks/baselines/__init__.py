"""The peers, as their users would tune them. Each runs in a process of its own."""
