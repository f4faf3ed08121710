"""An answer's thinking: in a field of its own, or in its text between tags."""

from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
BLOCK = (OPEN + "\n", f"\n{CLOSE}\n\n")  # as Qwen3 and DeepSeek-R1 write it
EMPTY_BLOCK = "".join(BLOCK)
FIELDS = ("reasoning_content", "thinking", "reasoning")  # one field, under the names that transformers knows


class Thought(NamedTuple):
    text: str
    field: str = FIELDS[0]  # what the row calls it


def has_tags(answer: str) -> bool:
    return OPEN in answer or CLOSE in answer


def never_closes(answer: str) -> bool:
    """As where a generation was cut short."""
    return answer.lstrip().startswith(OPEN) and CLOSE not in answer


def with_block(answer: str, thought: Thought | None) -> str:
    """An answer that has a block already keeps that one."""
    if thought is None or CLOSE in answer:
        return answer
    return thought.text.strip("\n").join(BLOCK) + answer.lstrip("\n")


def without_blocks(answer: str) -> str:
    """A block may lack its opening tag, which some models get in their prompt."""
    first, *later = answer.split(CLOSE)
    *closed, last = first, *(segment.lstrip("\r\n") for segment in later)
    return ("".join(segment.partition(OPEN)[0] for segment in closed if OPEN in segment) + last).lstrip("\n")
