"""Plain DistributedDataParallel, with checkpoints within epochs and at their ends.

torchrun --nproc-per-node 2 examples/ddp.py
torchrun --nproc-per-node 2 examples/ddp.py --resume checkpoints/step-8.pt
"""

import torch
import torch.distributed as dist
from toy_task import EPOCHS, SAVE_EVERY, Points, Regression, arguments

import feedline as fl


def main(argv: list[str] | None = None) -> torch.nn.Module:
    args = arguments(__doc__, argv)
    loader = fl.DataLoader(Points(), 8, True, num_workers=args.num_workers, seed=0, shard=True)
    model = torch.nn.parallel.DistributedDataParallel(Regression())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first_epoch = step = 0
    if args.resume:
        saved = torch.load(args.resume)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["data"])
        first_epoch, step = saved["epoch"], saved["step"]

    def save(name: str, epoch: int) -> None:
        # For this dataset rank 0's state would do. Merging also serves a filtered or packed pipe.
        states = [{}] * dist.get_world_size()
        dist.all_gather_object(states, loader.state_dict())
        if dist.get_rank() == 0:
            training = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            position = {"data": fl.merge_states(states), "epoch": epoch, "step": step}
            torch.save(training | position, args.out / f"{name}.pt")

    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save(f"step-{step}", epoch)
        save(f"epoch-{epoch}", epoch + 1)
    return model.module


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(main().state_dict())
    dist.destroy_process_group()
