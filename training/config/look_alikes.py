"""Finds what web pages, word processors and input methods put in place of YAML's own characters.

Each function gives the first such character, or None. Prose and names in other scripts keep theirs.
"""

import re

_SPACE = "\u00a0\u1680\u2000-\u200a\u202f\u205f\u2800\u3000\u3164"
_INVISIBLE = "\u00ad\u034f\u061c\u180e\u200b-\u200f\u2028-\u202e\u2060-\u206f\ufeff"
_BLANK = f"[{_SPACE}{_INVISIBLE}]"
_QUOTE = "[\u2018-\u201f]"
_COLON = "[\u02d0\u2236\ua789\ufe13\ufe55\uff1a]"
_DASH_OR_COMMA = "[\u2010-\u2015\u2212\ufe63\uff0d\u3001\uff0c]"

_AT_AN_END = re.compile(rf"^{_BLANK}|{_BLANK}(?=$|#)|^{_QUOTE}(?=[^\u2018-\u201f]*{_QUOTE}$)")
_PROSE = re.compile(r"[^\W\x00-\x7f]|(?<!,) ")  # a letter beyond ASCII, or a space between words
_IN_A_NAME = re.compile(f"{_BLANK}|{_QUOTE}|{_COLON}|{_DASH_OR_COMMA}")
_IN_MARKUP = re.compile(
    rf"""^[\s-]*(?:\w+ *)?(?:: *(?:["'\[{{][^#]*["'\]}}] *)?)?({_BLANK}|{_COLON}|{_QUOTE}(?=.*: )|\uff03)""", re.ASCII
)


def in_key(key: str) -> str | None:
    return next((character for character in key if not character.isascii()), None)


def in_value(unquoted: str) -> str | None:
    found = _AT_AN_END.search(unquoted) or (None if _PROSE.search(unquoted) else _IN_A_NAME.search(unquoted))
    return found[0] if found else None


def in_broken_text(line: str) -> str | None:
    """In a line's indentation, or around its key, its colon or its quotes."""
    found = _IN_MARKUP.match(line)
    return found[1] if found else None
