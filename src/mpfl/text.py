"""Users' words: comparing them, suggesting the one that was meant, and showing them safely."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence


def fold(text: str) -> str:
    """The form in which names are compared: without letter case, accents or the choice of word separator."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not "\u0300" <= letter <= "\u036f")
    return "_".join(text.casefold().replace("-", " ").replace("_", " ").split())


def loosely_folded(name: str) -> str:
    """The same without closing punctuation. Names that differ only so are taken for a slip."""
    return fold(name).rstrip(".,;")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that proposes the choice nearest to a mistyped word, with a space before it, or nothing."""
    by_fold = {fold(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(fold(word), by_fold, n=1, cutoff=0.7)
    return f" Did you mean {by_fold[nearest[0]]!r}?" if nearest else ""


def some(items: Sequence[object], most: int = 8) -> str:
    """The first few items, joined for a message."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(str(item) for item in items[:most]) + more


def counted(count: int, noun: str) -> str:
    """`1 day`, `1,200 days`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal or an SVG takes none as an instruction."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
