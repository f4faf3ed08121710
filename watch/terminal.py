"""Whatever is shown may quote a job, a row or a model's files, and must not steer the terminal."""

import re
import unicodedata

# Controls, invisible formatting such as bidi overrides, undecoded bytes, and other line breaks.
_UNSEEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_CANDIDATE = re.compile("[^\t\n -~\u200c\u200d]")  # Persian and emoji are written with these two joiners


def printable(text: str) -> str:
    """Such characters are spelled out, as in `\\x1b`."""
    return _CANDIDATE.sub(lambda found: _shown(found[0]), text)


def _shown(character: str) -> str:
    return ascii(character)[1:-1] if unicodedata.category(character) in _UNSEEN_CATEGORIES else character
