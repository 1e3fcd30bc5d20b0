"""Users' words: comparing them, suggesting the one that was meant, and showing them safely."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from mpfl.errors import InputError


def read_text(path: Path, *, max_bytes: int, encoding: str = "utf-8-sig") -> str:
    """A text file's content, without a byte-order mark and with every kind of line end as a newline."""
    require_file(path, max_bytes=max_bytes)
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8 ({error})") from None


def require_file(path: Path, *, max_bytes: int) -> None:
    """Refuse a file that is absent or too large, before any of it is read."""
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*") if other.is_file()]
        raise InputError(f"There is no file {path}.{suggest(path.name, beside)}")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")


def fold(text: str) -> str:
    """The form in which names are compared: without letter case, accents or the choice of word separator."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not "\u0300" <= letter <= "\u036f")
    return "_".join(text.casefold().replace("-", " ").replace("_", " ").split())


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
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal or an SVG takes none as an instruction."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
