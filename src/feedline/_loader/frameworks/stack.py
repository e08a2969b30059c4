"""Finding a framework among the callers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

#: Given a loader, an attribute's name and the frame that reads it: values to give in its place.
Answers = Callable[[Any, str, FrameType], Mapping[str, Any]]

LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def runs(frame: FrameType, function: str) -> bool:
    """Whether it is a frame of `name` or `Class.name`, or of a comprehension in that."""
    while frame.f_code.co_name in ("<dictcomp>", "<listcomp>", "<genexpr>") and frame.f_back:
        frame = frame.f_back
    owner, _, name = function.rpartition(".")
    if frame.f_code.co_name != name:
        return False
    if "self" not in frame.f_locals:
        return not owner
    return any(kind.__name__ == owner for kind in type(frame.f_locals["self"]).__mro__)


def called_from(packages: tuple[str, ...], *functions: str) -> FrameType | None:
    """The nearest frame of one of these functions, which are given by their qualified names."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if package_of(frame) in packages and any(runs(frame, name) for name in functions):
            return frame
        frame = frame.f_back
    return None
