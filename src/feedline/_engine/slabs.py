"""Recycled batch memory.

Fresh memory costs a page fault for every 4 KB, which is more than filling it. So batches are
built in slabs that are used again once nothing refers to them.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# conda's Python is built without `os.memfd_create`, so this asks the C library.
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
CAN_SHARE = hasattr(_libc, "memfd_create") and os.path.isdir("/proc/self/fd")
_SPARE_SLABS, _SPARE_BYTES = 4, 64 * 2**20
_KEPT_SLABS, _KEPT_BYTES, _MOST_SLABS = 16, 256 * 2**20, 256

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def memory_file(name: bytes = b"feedline") -> int:
    """The descriptor of a new file in anonymous memory. It needs `CAN_SHARE`."""
    assert _libc is not None
    close_on_exec = 1
    if (fd := _libc.memfd_create(name, close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def mapped(fd: int, size: int, shared: bool = True) -> memoryview:
    """Map a file through torch, since Python's `mmap` would hold a descriptor for each."""
    storage: Any = torch.UntypedStorage.from_file(f"/proc/self/fd/{fd}", shared, size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data


def _lease(memory: memoryview, nbytes: int, ended: Callable[[], None]) -> Bytes:
    """An array that outlives all its views, as their base. A tensor can die before its aliases."""
    lease = np.frombuffer(memory, np.uint8, nbytes)
    weakref.finalize(lease, ended).atexit = False
    return lease


@dataclass(slots=True)
class Slab:
    number: int
    memory: memoryview
    address: int
    users: int = 0
    retired: bool = False


class Pool:
    """The slabs that one worker fills. It never waits for a free one.

    With `share`, they are anonymous shared memory: `share(number, size, fd)` announces each, and
    `share(number, 0, None)` its end.
    """

    def __init__(self, share: Callable[[int, int, int | None], None] | None = None) -> None:
        self._share = share
        self._slabs: dict[int, Slab] = {}
        self._free: list[Slab] = []
        #: Appended to by finalizers, which run on any thread at any time.
        self._released: deque[tuple[int, bool]] = deque()
        self._numbers = itertools.count()

    def allocate(self, nbytes: int) -> Bytes:
        self._collect()
        size = 1 << (nbytes - 1).bit_length()  # Pages that are never touched cost nothing.
        slab = next((slab for slab in reversed(self._free) if len(slab.memory) == size), None)
        if slab is None:
            slab = self._create(size)
        else:
            self._free = [other for other in self._free if other is not slab]
        while len(self._free) > _SPARE_SLABS and self._spare_bytes() > _SPARE_BYTES:
            self._forget(self._free.pop(0))
        slab.users += 1
        number, release = slab.number, self._released.append
        return _lease(slab.memory, nbytes, lambda: release((number, False)))

    def lend(self, data: Bytes) -> tuple[int, int] | None:
        """If the data lies in a slab, count the reader as its user and give number and offset."""
        address = data.__array_interface__["data"][0]
        for slab in self._slabs.values():
            if 0 <= address - slab.address < len(slab.memory):
                slab.users += 1
                return slab.number, address - slab.address
        return None

    def release(self, returned: list[tuple[int, bool]]) -> None:
        """Take back slabs from the reader, each with whether it must not be used again."""
        self._released.extend(returned)

    def _collect(self) -> None:
        while self._released:
            number, retire = self._released.popleft()
            slab = self._slabs[number]
            slab.users -= 1
            slab.retired |= retire
            if not slab.users:
                (self._forget if slab.retired else self._free.append)(slab)

    def _spare_bytes(self) -> int:
        return sum(len(slab.memory) for slab in self._free)

    def _create(self, size: int) -> Slab:
        number = next(self._numbers)
        if self._share is None:
            memory = np.empty(size, np.uint8).data
        else:
            fd = memory_file()
            try:
                os.ftruncate(fd, size)
                memory = mapped(fd, size)
                self._share(number, size, fd)
            finally:
                os.close(fd)
        address = np.frombuffer(memory, np.uint8).__array_interface__["data"][0]
        slab = self._slabs[number] = Slab(number, memory, address)
        return slab

    def _forget(self, slab: Slab) -> None:
        del self._slabs[slab.number]
        if self._share is not None:
            self._share(slab.number, 0, None)


class Leases:
    """The reader's side of one worker's pool."""

    def __init__(self) -> None:
        self._slabs: dict[int, memoryview] = {}
        self._returned: deque[tuple[int, bool, int]] = deque()
        self._count = self._bytes = 0

    def update(self, number: int, size: int, fd: int | None) -> None:
        if fd is None:
            del self._slabs[number]
            return
        try:
            self._slabs[number] = mapped(fd, size)
        finally:
            os.close(fd)

    def take(self, number: int, offset: int, nbytes: int) -> Bytes:
        """Part of a slab. If the program is keeping many batches, a copy of it."""
        memory, forks, returned = self._slabs[number][offset:], _forks, self._returned.append
        self._count, self._bytes = self._count + 1, self._bytes + nbytes
        # A child that was forked meanwhile may still read the batch, so its slab is retired.
        lease = _lease(memory, nbytes, lambda: returned((number, forks != _forks, nbytes)))
        hoarding = self._count > _KEPT_SLABS and self._bytes > _KEPT_BYTES
        return lease.copy() if hoarding or self._count > _MOST_SLABS else lease

    def returned(self) -> list[tuple[int, bool]]:
        """The slabs to give back to the worker."""
        slabs = []
        while self._returned:
            number, retire, nbytes = self._returned.popleft()
            self._count, self._bytes = self._count - 1, self._bytes - nbytes
            slabs.append((number, retire))
        return slabs

    def clear(self) -> None:
        """Unmap the slabs, apart from those that batches still use."""
        self._slabs.clear()
