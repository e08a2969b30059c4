"""Accelerate. With `shard=True`, `prepare` keeps the loader and `save_state` saves its position.

torchrun --nproc-per-node 2 examples/accelerate_loop.py
torchrun --nproc-per-node 2 examples/accelerate_loop.py --resume checkpoints/step-8
"""

import json

import torch
from accelerate import Accelerator
from toy_task import EPOCHS, SAVE_EVERY, Points, Regression, arguments

import feedline as fl


def main(argv: list[str] | None = None) -> torch.nn.Module:
    args = arguments(__doc__, argv)
    accelerator = Accelerator(cpu=True)
    loader = fl.DataLoader(Points(), 8, True, num_workers=args.num_workers, seed=0, shard=True)
    regression = Regression()
    optimizer = torch.optim.SGD(regression.parameters(), lr=0.05, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(regression, optimizer, loader)
    first_epoch = step = 0
    if args.resume:
        accelerator.load_state(args.resume)
        first_epoch, step = json.loads((args.resume / "progress.json").read_text())

    def save(name: str, epoch: int) -> None:
        accelerator.save_state(args.out / name)
        if accelerator.is_main_process:
            (args.out / name / "progress.json").write_text(json.dumps([epoch, step]))

    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save(f"step-{step}", epoch)
        save(f"epoch-{epoch}", epoch + 1)
    return regression


if __name__ == "__main__":
    print(main().state_dict())
