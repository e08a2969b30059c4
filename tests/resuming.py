"""The one check that every operator and source goes through: resume at every step."""

import itertools
import json

import numpy as np
import torch

import feedline as fl


def plain(value):
    """A batch as builtins that compare with `==`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype).removeprefix("torch."), value.tolist()
    if isinstance(value, dict):
        return {key: plain(held) for key, held in value.items()}
    if isinstance(value, list | tuple):
        return [plain(held) for held in value]
    return value


def stored(state):
    """A state as it comes back from a file."""
    return json.loads(json.dumps(state))


def check_resumes(make, *, most=200, workers=2, view=plain, **options):
    """Save before, after each batch of, and after an epoch. Each state must give the same rest.

    Every state is restored without workers, and again after one more batch. Three are also
    restored on workers, which must give the same batches and states. `make()` builds the dataset
    or pipe, and an endless one is cut at `most` batches. Returns the epoch's batches.
    """
    options = {"batch_size": None, "seed": 0, **options}

    def loader(num_workers=0, state=None):
        made = fl.DataLoader(make(), num_workers=num_workers, **options)
        if state is not None:
            made.load_state_dict(stored(state))
            assert stored(made.state_dict()) == stored(state)
        return made

    def run(made, limit):
        batches, states = [], [made.state_dict()]
        for batch in itertools.islice(made, limit):
            batches.append(view(batch))
            states.append(made.state_dict())
        return batches, states

    unbroken = loader()
    expected, states = run(unbroken, most)
    for step, state in enumerate(states):
        rest, later = run(loader(state=state), most - step)
        assert rest == expected[step:], f"resumed at step {step}"
        if rest:
            again = run(loader(state=later[1]), most - step - 1)[0]
            assert again == expected[step + 1 :], f"resumed at step {step}, and again one later"
    for step in sorted({0, len(expected) // 2, len(expected)}) if workers else ():
        rest, later = run(loader(workers, states[step]), most - step)
        assert rest == expected[step:], f"resumed at step {step} on {workers} workers"
        middle = len(rest) // 2
        assert run(loader(state=later[middle]), most - step - middle)[0] == rest[middle:]
    if len(expected) < most:
        following = loader(state=unbroken.state_dict())
        assert run(following, most)[0] == run(unbroken, most)[0], "resumed after the epoch"
    return expected


def run_ranks(make, ranks, state=None, steps=None, **options):
    """Run each rank's loader in turn. Returns their batches, and their merged state."""
    options = {"batch_size": None, "seed": 0, "uneven": "allow", **options}
    batches, states = [], []
    for rank in range(ranks):
        loader = fl.DataLoader(make(), shard=(rank, ranks), **options)
        if state is not None:
            loader.load_state_dict(stored(state))
        iterator = iter(loader)
        batches.append(list(itertools.islice(iterator, steps)))
        ended = steps is None or len(batches[-1]) < steps
        states.append(loader.state_dict(back=int(ended)))
    return batches, fl.merge_states(states)
