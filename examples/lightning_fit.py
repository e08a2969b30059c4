"""Lightning. Its checkpoints hold the loader's position, with no code for that here.

torchrun --nproc-per-node 2 examples/lightning_fit.py
torchrun --nproc-per-node 2 examples/lightning_fit.py --resume checkpoints/step-8.ckpt
"""

import os
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from toy_task import EPOCHS, SAVE_EVERY, Points, Regression, arguments

import feedline as fl


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Regression()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def main(argv: list[str] | None = None) -> torch.nn.Module:
    args = arguments(__doc__, argv)
    loader = fl.DataLoader(Points(), 8, True, num_workers=args.num_workers, seed=0, shard=True)
    saver = partial(ModelCheckpoint, args.out, save_top_k=-1, auto_insert_metric_name=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=EPOCHS,
        logger=False,
        callbacks=[saver("step-{step}", every_n_train_steps=SAVE_EVERY), saver("epoch-{epoch}")],
    )
    task = Task()
    trainer.fit(task, loader, ckpt_path=args.resume)
    return task.model


if __name__ == "__main__":
    print(main().state_dict())
