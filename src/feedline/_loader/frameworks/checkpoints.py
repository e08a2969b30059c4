"""Frameworks ask every rank for its state, and keep one. That one has to speak for all."""

from __future__ import annotations

import pickle
from itertools import count
from typing import Any

from feedline._engine.agreement import job_store, poll
from feedline._engine.notices import announce
from feedline._loader.frameworks.stack import LIGHTNING, called_from
from feedline._loader.state import merge_states
from feedline._pipes.run import world

_WAIT_SECONDS = 120.0
#: How many exchanges stay in the store. One checkpoint makes one for each loader.
_KEPT = 64
_exchanges = count()


def for_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """The state of all ranks if a framework is saving it, and otherwise this rank's."""
    rank, size = world()
    if size == 1 or "all" in state["positions"]:
        return state
    if called_from(LIGHTNING, "_FitLoop.on_save_checkpoint"):
        return _joined(state, reads=rank == 0)
    if called_from(("accelerate",), "Accelerator.save_state"):
        return _joined(state, reads=True)  # Every rank writes the same file.
    return state


def _joined(state: dict[str, Any], reads: bool) -> dict[str, Any]:
    """Through the store: after an error, a rank may be saving alone, and must get to write."""
    (rank, size), store, number = world(), job_store(), next(_exchanges)
    keys = [f"checkpoint/{number}/{other}" for other in range(size)]
    store.set(keys[rank], pickle.dumps(state))
    store.delete_key(f"checkpoint/{number - _KEPT}/{rank}")
    if not reads:
        return state
    if not poll(lambda: store.check(keys), _WAIT_SECONDS):
        announce("log", f"Only some ranks are saving, so this is the state of rank {rank} alone.")
        return state
    return merge_states(map(pickle.loads, store.multi_get(keys)))
