"""How much host memory a rank may take."""

import psutil

from .cgroups import memory_limits


def spare_bytes(ranks_on_node: int) -> int:
    """This rank's share of what the machine has available, and of what a container's or SLURM's limit leaves."""
    own = psutil.Process().memory_info().rss
    shares = (limit // ranks_on_node - own for limit in memory_limits())
    return min([int(psutil.virtual_memory().available) // ranks_on_node, *shares])


def total_bytes(ranks_on_node: int) -> int:
    """This rank's share of the machine, or of a limit on it, whatever is in use."""
    return min([int(psutil.virtual_memory().total), *memory_limits()]) // ranks_on_node
