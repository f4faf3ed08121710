"""Cuts rows at random places, where a plan would cut them into segments of equal cost."""

import random
from itertools import pairwise

from shardline.models.flops import TrainingFlops

from .engine import trace_rank


def random_lengths(length, seed):
    """Most rows get some segments of one token, at the start, at the end or in a row."""
    chance = random.Random(f"{seed} {length}")
    cuts = {0, length, *chance.choices(range(length), k=chance.randint(1, 5))}
    cuts |= {cut + step for cut in sorted(cuts) for step in (-1, 1) if chance.random() < 0.2}
    return [stop - start for start, stop in pairwise(sorted(cut for cut in cuts if 0 <= cut <= length))]


def use_random_cuts(seed=0):
    TrainingFlops.segment_lengths = lambda _, length, first: random_lengths(length, seed)


def cut_at_random(*arguments, seed=0):
    use_random_cuts(seed)
    return trace_rank(*arguments)
