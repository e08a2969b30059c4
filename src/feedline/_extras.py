"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from feedline's {extra!r} extra. Install it from a "
            f'feedline checkout with: pip install ".[{extra}]" (the requirement feedline[{extra}])',
            name=error.name,
        ) from error
