"""What commands print. Results go to standard output, and all else to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cudaep.errors import OptionError

OK, FAILED, MISUSED = 0, 1, 2


def printable(text: str) -> str:
    """A model's names cannot break a line, or command the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_lines(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))))


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: object) -> str:
    return json.dumps(_strict(value))


def writable(name: str | None, *suffixes: str) -> Path | None:
    """Checked before the work whose result it will hold. The suffix keeps a slip from overwriting a model."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise OptionError(f"{name} cannot be written: {'it is a' if path.is_dir() else 'there is no such'} folder.")
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"{name} is not accepted as a file to write: end it in {' or '.join(suffixes)}.")
    return path
