"""Copying pipes and services by pickling, without needing all of them to pickle."""

from __future__ import annotations

import io
import pickle
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

_SHARED = (type, FunctionType, ModuleType, np.ndarray, torch.Tensor)


class _Place(int):
    """Stands for an object that copies share."""


class Frozen:
    """A value as it is now. Copies share its code, its arrays and whatever cannot be pickled."""

    def __init__(self, value: Any) -> None:
        self._file = io.BytesIO()
        writer = _Writer(self._file)
        writer.dump(value)
        self._shared = writer.shared

    def copy(self) -> Any:
        self._file.seek(0)
        reader = _Reader(self._file)
        reader.shared = self._shared
        return reader.load()

    def serialized(self) -> bytes:
        """For another process. Importable code goes by name, so that it keeps its globals."""
        value = self.copy()
        try:
            return pickle.dumps(value, 5)
        except (pickle.PicklingError, AttributeError):
            return cloudpickle.dumps(value, 5)  # type: ignore[no-any-return]


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _Place:
            return NotImplemented
        if not isinstance(value, _SHARED):
            try:
                # A name is how a singleton pickles, and sharing it comes to the same.
                if not isinstance(reduced := value.__reduce_ex__(5), str):
                    return reduced
            except Exception:
                pass  # Generators, open files, locks and queues each refuse in their own way.
        self.shared.append(value)
        return _Place, (len(self.shared) - 1,)


class _Reader(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _Place.__name__):
            return self.shared.__getitem__
        return super().find_class(module, name)
