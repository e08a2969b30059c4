"""What torch's `get_worker_info()` returns in our workers."""

from __future__ import annotations

import sys
import threading
from typing import Any

from torch.utils.data._utils import worker as torch_worker


class Info(torch_worker.WorkerInfo):
    """Records what was looked at, which shows whether a dataset splits itself by worker."""

    ours = True
    looked: set[str]

    def __init__(self, worker: int, workers: int, seed: int, dataset: Any) -> None:
        object.__setattr__(self, "looked", set())
        super().__init__(id=worker, num_workers=workers, seed=seed, dataset=dataset)

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers", "dataset"):
            self.looked.add(name)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Info, (self.id, self.num_workers, self.seed, self.dataset)

    def change(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


_thread = threading.local()


def _current() -> Any:
    # Seeing a worker, torch's collation would build each batch in /dev/shm.
    caller = sys._getframe(2).f_code.co_name
    info = getattr(_thread, "info", torch_worker._worker_info)
    return None if caller == "collate_tensor_fn" and isinstance(info, Info) else info


def _get_worker_info() -> Any:
    return _feedline_worker_info()  # type: ignore[name-defined]  # noqa: F821


def _install() -> None:
    """Make torch's function, which programs have already imported by name, know of threads."""
    vars(torch_worker)["_feedline_worker_info"] = _current
    torch_worker.get_worker_info.__code__ = _get_worker_info.__code__


def set_for_process(info: Info | None) -> None:
    _install()
    vars(_thread).clear()
    torch_worker._worker_info = info


class Acting:
    """Within this context, which may be entered many times, the thread is that worker."""

    def __init__(self, info: Any) -> None:
        _install()
        self.info = info

    def __enter__(self) -> None:
        self._outer = vars(_thread).copy()
        _thread.info = self.info

    def __exit__(self, *_: object) -> None:
        del _thread.info
        vars(_thread).update(self._outer)
