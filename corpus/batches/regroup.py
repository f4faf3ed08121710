"""Regroups a step's examples into micro-batches of about equal cost, balanced over replicas."""

import heapq
from collections.abc import Callable, Sequence


def regroup(
    lengths: Sequence[int], cost: Callable[[int], int], replicas: int, token_limit: int
) -> list[list[list[int]]]:
    """For each replica, its micro-batches, as indices into `lengths`.

    A replica may get none. An example over the limit is a micro-batch by itself.
    """
    costs = [cost(length) for length in lengths]
    dearest_first = sorted(range(len(lengths)), key=lambda index: -costs[index])

    def micro_batches(share: list[int]) -> list[list[int]]:
        fitting = [index for index in share if lengths[index] <= token_limit]
        count = -(-sum(lengths[index] for index in fitting) // token_limit)
        while True:
            groups = _balance(fitting, costs, count)
            if all(sum(lengths[index] for index in group) <= token_limit for group in groups):
                return [[index] for index in share if lengths[index] > token_limit] + groups
            count += 1 + count // 32  # several at once, or a large step would take quadratic time

    return [list(filter(None, micro_batches(share))) for share in _balance(dearest_first, costs, replicas)]


def _balance(dearest_first: Sequence[int], costs: Sequence[int], count: int) -> list[list[int]]:
    """Gives each example to the group that has the least so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in dearest_first:
        load, number = loads[0]
        groups[number].append(index)
        heapq.heapreplace(loads, (load + costs[index], number))
    return groups
