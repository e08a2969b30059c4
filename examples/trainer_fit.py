"""The transformers Trainer, reading from a feedline loader.

torchrun --nproc-per-node 2 examples/trainer_fit.py
torchrun --nproc-per-node 2 examples/trainer_fit.py --resume checkpoints/checkpoint-8
"""

from pathlib import Path
from typing import Any

import torch
from toy_task import EPOCHS, SAVE_EVERY, Points, Regression, arguments
from transformers import Trainer, TrainerCallback, TrainingArguments

import feedline as fl


class SavePosition(TrainerCallback):
    """Optional. Without the position, a resumed Trainer loads the used batches and drops them."""

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        folder.mkdir(exist_ok=True)
        position = objects["train_dataloader"].state_dict()
        torch.save(position, folder / f"loader-{args.process_index}.pt")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        control.should_save = True


def main(argv: list[str] | None = None) -> torch.nn.Module:
    args = arguments(__doc__, argv)
    settings = TrainingArguments(
        args.out, num_train_epochs=EPOCHS, learning_rate=0.05, save_steps=SAVE_EVERY, use_cpu=True
    )
    model = Regression()
    trainer = Trainer(model, settings, callbacks=[SavePosition])
    loader = fl.DataLoader(Points(), 8, True, num_workers=args.num_workers, seed=0, shard=True)
    trainer.get_train_dataloader = lambda: loader
    if args.resume:
        loader.load_state_dict(fl.merge_states(map(torch.load, args.resume.glob("loader-*.pt"))))
    trainer.train(resume_from_checkpoint=args.resume and str(args.resume))
    return model


if __name__ == "__main__":
    print(main().state_dict())
