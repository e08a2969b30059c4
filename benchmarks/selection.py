"""From the command line's words to rows, contenders and shapes."""

import re
from collections.abc import Sequence
from typing import Any

from benchmarks.rows import ROWS
from benchmarks.spec import Contender, Row


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,_-]+", text.lower()))


def find_rows(names: Sequence[str], everything: bool) -> list[Row]:
    """Names have spaces, which `make` does not quote, so the longest name that fits is taken."""
    if not names:
        return [row for row in ROWS.values() if row.default or everything]
    known: dict[tuple[str, ...], list[Row]] = {}
    for row in ROWS.values():
        for name in filter(None, [row.name, row.group]):
            known.setdefault(_words(name), []).append(row)
    words, found = _words(" ".join(names)), {}
    while words:
        fitting = [name for name in known if words[: len(name)] == name]
        if not fitting:
            raise ValueError(f"No row starts at {' '.join(words)!r}. --list shows the rows.")
        longest = max(fitting, key=len)
        found |= {row.name: row for row in known[longest]}
        words = words[len(longest) :]
    return list(found.values())


def find_contenders(row: Row, only: Sequence[str], quick: bool) -> list[Contender]:
    if only:
        return [each for each in row.contenders if _words(each.name) in map(_words, only)]
    return [each for each in row.contenders if each.quick or not quick]


def find_shapes(rows: Sequence[Row], changes: Sequence[str], scale: float) -> list[dict[str, Any]]:
    shapes = [dict(row.shape) for row in rows]
    for shape in shapes:
        if "samples" in shape:
            shape["samples"] = max(1, round(shape["samples"] * scale))
    for change in changes:
        name, _, text = change.partition("=")
        changed = [shape for shape in shapes if name in shape]
        if not changed:
            known = ", ".join(sorted({name for shape in shapes for name in shape}))
            raise ValueError(f"These rows have no parameter {name!r}. They have: {known}.")
        try:
            value = float(text)
        except ValueError:
            raise ValueError(f"--set {name} needs a number, as in --set {name}=64.") from None
        for shape in changed:
            shape[name] = type(shape[name])(value)
    return shapes
