"""Behaving correctly under training frameworks, with no code in the program.

They rebuild loaders from attributes, read ahead and save one rank's state, and offer no hook for
any of it. So a loader looks at who is calling, and imports nothing of theirs to find out.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from feedline._loader.frameworks import accelerate, lightning, skipping
from feedline._loader.frameworks.checkpoints import for_checkpoint
from feedline._loader.frameworks.stack import Answers, package_of

if TYPE_CHECKING:
    from feedline._loader.iterator import Batches

_ANSWERS: dict[str, Answers] = {
    "accelerate": accelerate.answers,
    "lightning": lightning.answers,
    "lightning_fabric": lightning.answers,
    "pytorch_lightning": lightning.answers,
    "transformers": skipping.answers,
}


class Hosted:
    """The base class of a loader, for what it keeps and says because of a framework."""

    _fit: lightning.Fit | None = None
    _prepared: accelerate.Prepared | None = None
    #: Whether Accelerate has built a loader of its own from this one.
    _replaced = False

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            caller = None if sys.modules.keys().isdisjoint(_ANSWERS) else sys._getframe().f_back
            answer = caller and _ANSWERS.get(package_of(caller))
            if answer and name in (special := answer(self, name, caller)):
                return special[name]
            return object.__getattribute__(self, name)

    @property
    def total_batch_size(self: Any) -> int:
        """The rows in one step over all ranks, as Accelerate's loaders report it."""
        recipe = self._recipe()
        return int((recipe.plan(self._epochs).batch_sizes or [1])[-1] * recipe.share.of)

    @staticmethod
    def _shard_beside(batch_sampler: Any, shard: Any) -> Any:
        return None if lightning.splits_predictions(batch_sampler) else shard

    def _before_pass(self: Any) -> None:
        lightning.begin_pass(self)

    def _followed(self, batches: Batches) -> Batches:
        """The iterator to give to the program."""
        return self._prepared.follow(batches) if self._prepared else batches  # type: ignore[return-value]

    def _saved(self: Any, save: Callable[[int], dict[str, Any]], back: int) -> dict[str, Any]:
        """The state without the batches that a framework has read but not yet passed on."""
        accelerate.check_not_replaced(self)
        held = lightning.held(self) + (self._prepared.ahead if self._prepared else 0)
        return for_checkpoint(save(back + held))
