"""Checks of Accelerate and the transformers Trainer that run on each of two ranks."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from frameworks import loaders
from frameworks.loaders import (
    EXACT,
    PLAIN,
    SIZE,
    Indexed,
    check_each_once,
    loader,
    of_all_ranks,
    real,
)
from resuming import plain
from transformers import Trainer, TrainerCallback, TrainingArguments


def fresh(**options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def is_prepared_to_give_each_sample_once(make, folder):
    torch.manual_seed(dist.get_rank())
    prepared = fresh().prepare(make())
    for _ in range(2):
        check_each_once([n for batch in prepared for n in real(batch)])


def resumes_with_save_state(make, folder, accumulation=1):
    def prepared():
        accelerator = fresh(gradient_accumulation_steps=accumulation)
        return accelerator, accelerator.prepare(make())

    accelerator, first = prepared()
    check_each_once([n for batch in first for n in real(batch)])
    second = []
    for batch in first:
        second.append(plain(batch))
        accelerator.save_state(folder / str(len(second)))
    third = plain(list(first))
    dist.barrier()
    for step in range(1, len(second) + 1):
        for skips in (False, True):  # As programs written for torch's loader do.
            accelerator, resumed = prepared()
            accelerator.load_state(folder / str(step))
            rest = accelerator.skip_first_batches(resumed, step) if skips else resumed
            assert plain([*rest, *resumed]) == second[step:] + third


def the_last_batch_applies_the_accumulated_gradients(folder):
    accelerator, applied = fresh(gradient_accumulation_steps=2), []
    model, prepared = accelerator.prepare(torch.nn.Linear(1, 1), EXACT["sharded pipe"]())
    for _ in prepared:
        with accelerator.accumulate(model):
            applied.append(accelerator.sync_gradients)
    assert applied == [False, True, True]
    assert prepared.total_batch_size == 8


def gathered_metrics_leave_padding_out(folder):
    accelerator = fresh()
    for size in (17, 21, 24):
        numbers, names = [], []
        for batch in accelerator.prepare(loader(Indexed(size), shard=True)):
            numbers += accelerator.gather_for_metrics(batch)["n"].tolist()
            names += accelerator.gather_for_metrics(list(map(str, batch["n"].tolist())))
        assert sorted(numbers) == sorted(map(int, names)) == list(range(size))


def what_cannot_be_done_right_is_refused(folder):
    with pytest.raises(ValueError, match=r"ByEnvironment refers to a rank.*shard=False"):
        fresh().prepare(loader(loaders.ByEnvironment()))
    told = fresh().prepare(loader(loaders.ByEnvironment(), shard=False))
    check_each_once([n for batch in told for n in real(batch)])
    with pytest.raises(ValueError, match="split_batches"):
        halved = DataLoaderConfiguration(split_batches=True)
        fresh(dataloader_config=halved).prepare(loader(Indexed(), shard=True))
    with pytest.raises(TypeError, match=r"accelerator\.prepare"):
        prepare_data_loader(loader(loaders.ByRank()))
    fresh().prepare(replaced := loader(Indexed()))
    with pytest.raises(RuntimeError, match="Pass shard=True"):
        replaced.state_dict()


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, n, x):
        self.seen.append(real({"n": n}))
        return {"loss": super().forward(x).sum()}


class SavePosition(TrainerCallback):
    def on_save(self, args, state, control, train_dataloader, **_):
        path = f"{args.output_dir}/{state.global_step}-{args.process_index}.pt"
        torch.save(train_dataloader.state_dict(), path)


def the_trainer_resumes(folder, dataset=None, make=None, **options):
    def train(out, step=None, restores=False):
        fixed = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "save_steps": 2}
        settings = TrainingArguments(folder / out, 4, max_steps=11, **fixed, **options)
        trainer = Trainer(model := Recorder(), settings, train_dataset=dataset and dataset())
        if make is not None:
            ours = make()
            trainer.get_train_dataloader = lambda: ours
            trainer.add_callback(SavePosition)
        if restores:
            ours.load_state_dict(torch.load(folder / "unbroken" / f"{step}-{dist.get_rank()}.pt"))
        trainer.train(step and str(folder / "unbroken" / f"checkpoint-{step}"))
        dist.barrier()
        return model.seen

    unbroken = train("unbroken")
    assert unbroken[:3] != unbroken[3:6]
    samples = [
        n for batches in zip(*of_all_ranks([unbroken]), strict=True) for b in batches for n in b
    ]
    assert sorted(samples[: 3 * SIZE]) == sorted([*range(SIZE)] * 3)
    for step, restores in product((4, 6), {False, make is not None}):
        rest = train("resumed", step, restores)
        assert rest == unbroken[step:], (step, restores, rest, unbroken)


CHECKS = {
    **{
        f"{kind} is prepared to give each sample once": partial(
            is_prepared_to_give_each_sample_once, make
        )
        for kind, make in PLAIN.items()
    },
    **{f"{kind} resumes": partial(resumes_with_save_state, make) for kind, make in EXACT.items()},
    "a loader that is read ahead resumes": partial(
        resumes_with_save_state, EXACT["filtered pipe"], accumulation=2
    ),
    "the Trainer resumes our loader": partial(the_trainer_resumes, make=EXACT["sharded dataset"]),
    "the Trainer resumes our pipe": partial(the_trainer_resumes, make=EXACT["filtered pipe"]),
    "the Trainer resumes a pipe under its own loader": partial(
        the_trainer_resumes, dataset=loaders.shuffled
    ),
    "the Trainer resumes a pipe that each rank's workers read": partial(
        the_trainer_resumes,
        dataset=loaders.shuffled,
        dataloader_num_workers=1,
        accelerator_config={"dispatch_batches": False},
    ),
    **{
        check.__name__: check
        for check in (
            the_last_batch_applies_the_accumulated_gradients,
            gathered_metrics_leave_padding_out,
            what_cannot_be_done_right_is_refused,
        )
    },
}
