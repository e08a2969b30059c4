"""Generators that users' datasets, transforms and samplers own or refer to."""

import functools
import random
import sys
import sysconfig
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from feedline._random.seeds import derive

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, range, np.ndarray, torch.Tensor})
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    "<frozen ",
)
_GLOBAL = {id(torch.default_generator), id(np.random.mtrand._rand), id(random.seed.__self__)}  # type: ignore[attr-defined]
_SMALL = 64
_MOST_OBJECTS = 20_000


def find(roots: Iterable[object], ignored: object = None) -> list[Any]:
    """Generators in attributes, closures, small containers and the globals that code names."""
    found = []
    queue = deque(roots)
    # Holding each object keeps its id from being reused.
    seen: dict[int, object] = {id(ignored): ignored}
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if type(value) in _PLAIN or id(value) in seen or id(value) in _GLOBAL:
            continue
        seen[id(value)] = value
        if not issubclass(type(value), _KINDS):
            queue.extend(_references(value))
        elif not isinstance(value, random.SystemRandom):
            found.append(value)
    return found


def _references(value: Any) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from _members(dict.values(value), dict.__len__(value))
    elif kind in (list, deque) or issubclass(kind, tuple):
        yield from _members(value, len(value))
    if kind is FunctionType:
        yield from _function_references(value)
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is BuiltinMethodType or kind.__name__ == "cython_function_or_method":
        yield getattr(value, "__self__", None)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind in (staticmethod, classmethod, property):
        yield value.fget if kind is property else value.__func__
    elif issubclass(kind, type):
        for base in value.__mro__:
            if not _is_library(sys.modules.get(base.__module__)):
                yield from vars(base).values()
    elif not issubclass(kind, ModuleType):
        yield kind
        yield from attributes(value).values()


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, slots included, read without running its code."""
    try:
        held = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        held = {}
    for base in type(value).__mro__:
        for name in vars(base).get("__slots__", ()):
            try:
                held[name] = object.__getattribute__(value, name)
            except AttributeError:
                continue
    return held


def _members(values: Iterable[object], count: int) -> Iterable[object]:
    """A large container is data, unless its first member has a generator."""
    if count <= _SMALL:
        return values
    first = next(iter(values))
    if type(first) in _PLAIN or isinstance(first, dict | list | tuple):
        return ()
    holds_one = any(isinstance(held, _KINDS) for held in (first, *attributes(first).values()))
    return islice(values, _MOST_OBJECTS) if holds_one else (first,)


def _function_references(function: FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__, function.__dict__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not bound yet.
            continue
    if function.__code__.co_filename.startswith(_LIBRARIES) or _is_ours(function.__module__):
        return
    names = code_names(function.__code__)
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and not _is_library(value):
            yield from (vars(value).get(name) for name in names)
        yield value


@functools.lru_cache(maxsize=1024)
def code_names(code: CodeType) -> tuple[str, ...]:
    """The global and attribute names that code uses, in nested functions too."""
    nested = (code_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return sum(nested, code.co_names)


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("feedline.")


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__")
    return file is None or file.startswith(_LIBRARIES) or _is_ours(module.__name__)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, words, normal = state
        generator.setstate((version, tuple(words), normal))
    else:
        generator.set_state(state)


def encode(state: Any) -> Any:
    """A generator's state as JSON."""
    if isinstance(state, torch.Tensor):
        return b64encode(state.numpy().tobytes()).decode()
    if isinstance(state, dict):
        return {k: v if isinstance(v, str) else encode(v) for k, v in state.items()}
    if isinstance(state, tuple):
        return [encode(part) for part in state]
    return state.tolist() if isinstance(state, np.ndarray) else state


def decode(state: Any) -> Any:
    if isinstance(state, str):
        return torch.frombuffer(bytearray(b64decode(state)), dtype=torch.uint8)
    return state


class Owned:
    """The generators reachable from some objects, to be reseeded together."""

    def __init__(self, roots: Iterable[object], ignored: object = None) -> None:
        self.generators = find(roots, ignored)
        # Generators seeded alike, such as one for an image and one for its mask, stay alike.
        first: dict[str, int] = {}
        states = (
            [repr(encode(s)) for s in self.take()]
            if self.generators[1:]
            else self.generators and [""]
        )
        self._families = [first.setdefault(state, len(first)) for state in states]

    def take(self) -> list[Any]:
        return [get_state(generator) for generator in self.generators]

    def put(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            set_state(generator, state)

    def seed(self, key: int) -> None:
        for generator, family in zip(self.generators, self._families, strict=True):
            seed = derive(key, family)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, np.random.RandomState):
                generator.seed(seed >> 31)
            else:
                generator.seed(seed)
