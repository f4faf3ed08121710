"""Cuts a tokenised conversation to its limit as LLaMA-Factory does, and labels it by position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .chat_format import Exchange
from .messages import BadRowError
from .rows import IGNORED_LABEL, Example


def medium_token(index: int) -> int:
    """It stands for the tokens of a row's medium until the row is cut. No other id is negative."""
    return 10 * IGNORED_LABEL - index


def shares(source: int, target: int, room: int) -> tuple[int, int]:
    """How many tokens each keeps. One that needs less than half stays whole; otherwise they are cut in proportion."""
    if 2 * target >= room:
        target = min(target, room - source if 2 * source < room else int(room * (target / (source + target))))
    return min(source, room - target), target


def _loses_a_medium(prompt: list[int], length: int) -> bool:
    """Or the token that closes one."""
    return length < len(prompt) and min(prompt[max(0, length - 1) :]) < 0


def _before_last_answer(exchanges: Sequence[Exchange]) -> list[int]:
    *history, (source, _) = exchanges
    return [token for exchange in history for ids in exchange for token in ids] + source


def _too_long(prompt: list[int]) -> BadRowError:
    return BadRowError(
        f"its prompt has {len(prompt):,} tokens, of which {sum(token < 0 for token in prompt):,} are media, and leaves "
        "no room for an answer: raise `cutoff_len`, or lower the keys for pixels and frames"
    )


@dataclass(frozen=True)
class Labeller:
    limit: int
    final_eos: int | None = None  # for a template with efficient EOS
    train_on_prompt: bool = False
    mask_history: bool = False

    def label(self, versions: Sequence[list[Exchange]]) -> tuple[tuple[Example, ...], bool]:
        """The sequences of one conversation, or of a chosen and a rejected one, and whether they were cut."""
        ending = [] if self.final_eos is None else [self.final_eos]
        sequences = self._pair(versions, ending) if versions[1:] else (self._single(versions[0], ending),)
        whole = sum(len(ids) for exchanges in versions for exchange in exchanges for ids in exchange)
        return sequences, sum(len(example.ids) - len(ending) for example in sequences) < whole

    def _single(self, exchanges: list[Exchange], ending: list[int]) -> Example:
        room, kept = self.limit - len(ending), list[Exchange]()
        for source, target in reversed(exchanges) if self.mask_history else exchanges:
            if room <= 0:
                break
            source_length, target_length = shares(len(source), len(target), room)
            if _loses_a_medium(source, source_length):  # the prompt stays whole, or its turn goes
                source_length, target_length = len(source), min(len(target), room - len(source))
                if target_length < 1:
                    if not kept:
                        raise _too_long(source)
                    break
            kept.append((source[:source_length], target[:target_length]))
            room -= source_length + target_length
        if self.mask_history and any(_loses_a_medium(source, 0) for source, _ in exchanges[: -len(kept)]):
            raise _too_long(_before_last_answer(exchanges))  # its answer may be about that medium
        ids: list[int] = []
        labels: list[int] = []
        for number, (source, target) in enumerate(reversed(kept) if self.mask_history else kept, 1):
            source_labels = source if self.train_on_prompt else _ignored(source)
            if ending and source and number > 1 and not self.mask_history:
                source_labels[0] = ending[0]
            ids += source + target
            labels += source_labels + (_ignored(target) if self.mask_history and number < len(kept) else target)
        return _example(ids + ending, labels + ending)

    def _pair(self, versions: Sequence[list[Exchange]], ending: list[int]) -> tuple[Example, ...]:
        prompts, answers = list(map(_before_last_answer, versions)), [turns[-1][1] + ending for turns in versions]
        prompt_length, answer_length = shares(max(map(len, prompts)), max(map(len, answers)), self.limit)
        if any(_loses_a_medium(prompt, prompt_length) for prompt in prompts):
            prompt_length = max(map(len, prompts))
            if (answer_length := self.limit - prompt_length) < 1:
                raise _too_long(prompts[0])
        cut = [
            (prompt[:prompt_length], answer[:answer_length]) for prompt, answer in zip(prompts, answers, strict=True)
        ]
        if not all(prompt and answer for prompt, answer in cut):
            raise BadRowError("nothing is left of its prompt or its answers within `cutoff_len`")
        return tuple(_example(prompt + answer, _ignored(prompt) + answer) for prompt, answer in cut)


def _ignored(ids: list[int]) -> list[int]:
    return [IGNORED_LABEL] * len(ids)


def _example(ids: list[int], labels: list[int]) -> Example:
    return Example(np.array(ids, np.int32), np.array(labels, np.int32))
