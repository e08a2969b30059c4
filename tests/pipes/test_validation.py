"""torch's decorators for determinism and type hints."""

import pickle

import pytest
import torch

import feedline as fl


class Numbers(fl.Pipe[tuple[int, str]]):
    def __init__(self, items, random=False):
        self.items = items

    @fl.runtime_validation
    def __iter__(self):
        yield from self.items


@fl.functional_datapipe("always_random")
@fl.non_deterministic
class Always(Numbers):
    pass


@fl.non_deterministic(lambda items, random=False: random)
class Sometimes(Numbers):
    pass


def test_marked_pipes_cannot_be_built_where_determinism_is_guaranteed():
    pairs = fl.pipe([(1, "a")])
    with fl.guaranteed_datapipes_determinism():
        assert list(Sometimes(pairs)) == [(1, "a")]
        for build in pairs.always_random, lambda: Sometimes(pairs, random=True):
            with pytest.raises(TypeError, match="non-deterministic"):
                build()
    assert list(pickle.loads(pickle.dumps(pairs.always_random()))) == [(1, "a")]


def test_the_guarantee_covers_torchs_own_marker():
    marked = torch.utils.data.non_deterministic(torch.utils.data.datapipes.iter.IterableWrapper)
    with fl.guaranteed_datapipes_determinism(), pytest.raises(TypeError, match="deterministic"):
        marked([1])


def test_items_are_checked_against_the_hint_unless_that_is_off():
    wrong = Numbers([(1, "a"), ("b", 2)])
    with fl.runtime_validation_disabled():
        assert len(list(wrong)) == 2
    with pytest.raises(RuntimeError, match="'b', 2"):
        list(wrong)


def test_pipe_arguments_are_checked_against_their_hints():
    class Words(fl.Pipe[str]):
        def __iter__(self):
            yield "a"

    @fl.argument_validation
    def first(pipe: fl.Pipe[tuple], default: int = 0):
        return next(iter(pipe), default)

    assert first(Always([(1, "a")])) == first(pipe=fl.pipe([(1, "a")])) == (1, "a")
    for wrong in [(1, "a")], Words():
        with pytest.raises(TypeError, match="'pipe'"):
            first(wrong)


@pytest.mark.parametrize(
    ("decorator", "wrong"),
    [(fl.non_deterministic, dict), (fl.non_deterministic, 3), (fl.runtime_validation, len)],
)
def test_decorators_refuse_other_things(decorator, wrong):
    with pytest.raises(TypeError):
        decorator(wrong)
