"""How heads, MLP columns and vocabulary rows are partitioned over ranks. Nothing needs to divide evenly."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

ALIGNMENT = 64  # suits the GPU's matrix units and 4-bit blocks
MIN_ALIGNED_UNITS_PER_RANK = 8  # below this, whole units would leave the ranks too unequal


def partition(count: int, parts: int, index: int) -> range:
    """The `index`th of `parts` consecutive ranges that cover `count` and differ by at most one, longest first."""
    size, longer = divmod(count, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


def partition_aligned(count: int, parts: int, index: int) -> range:
    """Like `partition`, but large counts are cut only at multiples of `ALIGNMENT`."""
    if count < ALIGNMENT * MIN_ALIGNED_UNITS_PER_RANK * parts:
        return partition(count, parts, index)
    units = scaled(partition(-(-count // ALIGNMENT), parts, index), ALIGNMENT)
    return range(units.start, min(units.stop, count))


def share_length(count: int, parts: int) -> int:
    """Of equal shares, so the last ones may end in padding."""
    return -(-count // parts)


def fill_in_order(sized: Iterable[tuple[Item, int]], capacity: int) -> list[list[Item]]:
    """Consecutive items, as many to a group as fit. One that exceeds the capacity is a group by itself."""
    groups: list[list[Item]] = []
    room = 0
    for item, size in sized:
        if not groups or size > room:
            groups.append([])
            room = capacity
        groups[-1].append(item)
        room -= size
    return groups


def chunk_length(values: int, per_token: int) -> int:
    """The most tokens, as a power of two, that have at most so many values. At least one."""
    return 1 << (max(1, values // per_token).bit_length() - 1)


def scaled(units: range, unit: int) -> range:
    return range(units.start * unit, units.stop * unit)


def shifted(run: range, distance: int) -> range:
    return range(run.start + distance, run.stop + distance)


class Heads(NamedTuple):
    query: range
    key_value: range


def partition_heads(query_heads: int, key_value_heads: int, parts: int, index: int) -> Heads:
    """A rank gets whole KV groups or, where ranks outnumber groups, a copy of one KV head and some of its queries."""
    group_size = query_heads // key_value_heads
    if parts <= key_value_heads:
        groups = partition(key_value_heads, parts, index)
        return Heads(scaled(groups, group_size), groups)
    group = next(group for group in range(key_value_heads) if index in partition(parts, key_value_heads, group))
    sharers = partition(parts, key_value_heads, group)
    queries = partition(group_size, len(sharers), index - sharers.start)
    first = group * group_size
    return Heads(range(first + queries.start, first + queries.stop), range(group, group + 1))
