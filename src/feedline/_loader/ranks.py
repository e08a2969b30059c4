"""Which share this rank reads, and what it has to agree on with the others."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from feedline._engine.agreement import VOTE_SECONDS, job_store, poll
from feedline._pipes.run import Share

#: How long a group without rank 0 waits for it, in case it has no loader.
_SEED_SECONDS = 10.0


class Ranks(NamedTuple):
    share: Share
    #: The global ranks of the process group, if there is one.
    members: tuple[int, ...] | None = None
    #: How long a rank waits for the others, if the pipe's `fullsync` says so.
    timeout: float = 0


def check_shard(shard: Any) -> None:
    if isinstance(shard, tuple | list):
        numbers = len(shard) == 2 and all(isinstance(number, int) for number in shard)
        if not numbers or not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard={shard!r} must be (rank, world_size), with 0 <= rank < size.")
    elif not (shard is None or isinstance(shard, bool) or _is_group(shard)):
        raise TypeError(
            f"shard must be True, False, (rank, world_size) or a process group that this rank is "
            f"in, not {shard!r}."
        )


def _is_group(value: Any) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def ranks_of(shard: Any) -> Ranks:
    if isinstance(shard, tuple | list):
        return Ranks(Share(*shard))
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks(Share())
    group: Any = dist.group.WORLD if shard is True else shard
    members = tuple(dist.get_process_group_ranks(group))
    return Ranks(Share(dist.get_rank(group), len(members)), members)


def offer_seed() -> None:
    """On rank 0, publish the job's seed. It is set once, so no two ranks can ever differ."""
    if dist.is_available() and dist.is_initialized() and dist.get_rank() == 0:
        job_store().compare_set("seed", "", str(torch.initial_seed()))


def shared_seed(ranks: Ranks) -> int:
    if ranks.members is None:
        return 0
    offer_seed()
    store = job_store()
    poll(lambda: store.check(["seed"]), VOTE_SECONDS if 0 in ranks.members else _SEED_SECONDS)
    return int(store.compare_set("seed", "", str(torch.initial_seed())))
