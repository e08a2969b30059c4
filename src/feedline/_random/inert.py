"""Recognising functions that cannot draw, since reseeding would cost more than they do."""

import dis
import functools
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, TypeVar

_T = TypeVar("_T")

#: By id, since users' callables need not be hashable.
_INERT: dict[int, Any] = {id(fn): fn for fn in (abs, bool, float, int, len, str)}
_PLAIN = (type(None), bool, int, float, str)
#: Arithmetic, comparisons and building small containers. No call, name or loop is among them.
_HARMLESS = (
    *(
        "RESUME",
        "NOP",
        "NOT_TAKEN",
        "RETURN_VALUE",
        "RETURN_CONST",
        "POP_",
        "JUMP_",
        "COPY",
        "SWAP",
    ),
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"),
)


def inert(code: _T) -> _T:
    """Vouch that a function of ours, or a class's instances, do little and draw nothing."""
    _INERT[id(code)] = code
    return code


def is_inert(fn: object) -> bool:
    """Whether it is vouched for, with any arguments that are bound to it."""
    if type(fn) is functools.partial:
        return id(fn.func) in _INERT and _is_plain([fn.args, fn.keywords])
    return id(fn) in _INERT


def may_draw(fn: object) -> bool:
    """False only where that is certain, as for `lambda row: row["label"] + 1`."""
    if is_inert(fn):
        return False
    if type(fn) is FunctionType:
        return bool(fn.__defaults__ or fn.__kwdefaults__) or not _is_arithmetic(fn.__code__)
    return True


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN or id(type(value)) in _INERT


@functools.lru_cache(maxsize=256)
def _is_arithmetic(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    # With a key that is not a constant, the object may well be a dataset.
    indexes = any(
        (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]")
        and not key.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT"))
        for key, step in pairwise(steps)
    )
    return not (indexes or code.co_freevars) and all(s.opname.startswith(_HARMLESS) for s in steps)
