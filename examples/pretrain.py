"""Mix two corpora, pack them, and train a tiny language model that can stop and resume.

python examples/pretrain.py books.txt news.jsonl --steps 200

A corpus is a text file with one document a line, or JSONL or Parquet with a `text` column. Running
the command again, with more steps, goes on from the checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn

import feedline as fl

READERS = {".jsonl": fl.read_jsonl, ".parquet": fl.read_parquet}


def batches(args: argparse.Namespace, tokenize: Any) -> fl.Pipe[Any]:
    corpora = [READERS.get(path.suffix, fl.read_text)(path).shuffle() for path in args.corpora]
    documents = [corpus.map(tokenize, input_col="text", output_col="ids") for corpus in corpora]
    pipe: fl.Pipe[Any] = (
        fl.mix(documents, args.weights, stop="never")
        .pack(args.length + 1, "ids", eos=tokenize.token_to_id(args.eos))
        .batch(args.batch_size)
        .collate()
    )
    return pipe


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 64, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.embed = heads, nn.Embedding(vocabulary, width)
        self.block = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
        self.predict = nn.Linear(width, vocabulary)
        self.register_buffer("rates", torch.logspace(0, -4, width // 2))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token from its own document only."""
        inputs, places = tokens[:, :-1], positions[:, :-1]
        document = (places == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        angles = places[..., None] * self.rates
        hidden = self.embed(inputs) + torch.cat([angles.sin(), angles.cos()], -1)
        hidden = self.block(hidden, ~visible.repeat_interleave(self.heads, 0))
        goes_on = positions[:, 1:] > 0
        return nn.functional.cross_entropy(self.predict(hidden[goes_on]), tokens[:, 1:][goes_on])


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpora", type=Path, nargs=2)
    parser.add_argument("--weights", type=float, nargs=2, default=[0.7, 0.3], help="of documents")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a model or a folder")
    parser.add_argument("--eos", default="<|endoftext|>", help="the token that ends a document")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, default=Path("pretrain.pt"))
    parser.add_argument("--num-workers", type=int, default=2)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    tokenize = fl.text.Tokenizer.from_pretrained(args.tokenizer, add_special_tokens=False)
    loader = fl.DataLoader(batches(args, tokenize), num_workers=args.num_workers, seed=0)
    torch.manual_seed(0)
    model = LanguageModel(tokenize.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": loader}
    done = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["dropout"])
        done = saved["step"]
    with loader:
        for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
            optimizer.zero_grad()
            loss = model(**batch)
            loss.backward()
            optimizer.step()
            if step % args.save_every == 0 or step == args.steps:
                print(f"step {step}: loss {loss.item():.3f}")
                saved = {name: part.state_dict() for name, part in parts.items()}
                unfinished = args.checkpoint.with_suffix(".part")
                torch.save({**saved, "dropout": torch.get_rng_state(), "step": step}, unfinished)
                unfinished.replace(args.checkpoint)


if __name__ == "__main__":
    main()
