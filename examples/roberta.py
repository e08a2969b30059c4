"""RoBERTa batches from SST-2, written per row and run per column."""

from pathlib import Path
from typing import Any

import feedline as fl


def batches(path: Path, batch_size: int) -> fl.Pipe[Any]:
    tokenize = fl.text.Tokenizer.from_pretrained("FacebookAI/roberta-base", max_length=256)
    pipe: fl.Pipe[Any] = (
        fl.read_csv(path)
        .map(str.strip, input_col="sentence")  # GLUE ends each with a space, which is a token.
        .map(tokenize, input_col="sentence", output_col="tokens")
        .batch(batch_size)
        .collate(pad={"tokens": 1})
    )
    return pipe


if __name__ == "__main__":
    from roberta_command import parser, train

    args = parser(__doc__, downloads=False).parse_args()
    path = args.data / f"{args.split}.tsv" if args.data.is_dir() else args.data
    loader = fl.DataLoader(batches(path, args.batch_size), num_workers=args.num_workers)
    train(((batch["tokens"], batch["label"]) for batch in loader), args.train_steps)
