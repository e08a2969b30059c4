"""RoBERTa batches from SST-2 in torchtext's steps, on frames.

A TorchArrow script needs other imports and `load_vocab`. `rebatch` is new: it lets each step work
on a large frame, whatever the batch size.
"""

from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import nn

import feedline.frame.dtypes as dt
import feedline.text.transforms as T
from feedline import DataLoader, Pipe
from feedline.frame import DataFrame, PadSequence
from feedline.text import SST2, load_vocab


class RobertaTransform(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        files = [hf_hub_download("openai-community/gpt2", n) for n in ("vocab.json", "merges.txt")]
        self.tokenizer = T.GPT2BPETokenizer(files[0], files[1])
        self.vocab = T.VocabTransform(load_vocab("FacebookAI/roberta-base"))
        self.add_bos, self.add_eos = T.AddToken(0, begin=True), T.AddToken(2, begin=False)

    def forward(self, frame: DataFrame) -> DataFrame:
        frame["tokens"] = frame["text"].map(self.tokenizer, dtype=dt.List(dt.string))
        frame["tokens"] = frame["tokens"].list.slice(stop=254)
        frame["tokens"] = frame["tokens"].map(self.vocab, dtype=dt.List(dt.int32))
        frame["tokens"] = frame["tokens"].map(self.add_bos)
        frame["tokens"] = frame["tokens"].map(self.add_eos)
        return frame


def batches(
    transform: RobertaTransform,
    data: Path | None,
    split: str,
    batch_size: int,
    dataframe_size: int = 4096,
) -> Pipe[Any]:
    pipe: Pipe[Any] = (
        SST2(data, split)
        .dataframe(dataframe_size=dataframe_size, columns=["text", "labels"])
        .map(transform)
        .map(partial(DataFrame.drop, columns=["text"]))
        .rebatch(batch_size)
        .map(partial(DataFrame.to_tensor, conversion={"tokens": PadSequence(padding_value=1)}))
    )
    return pipe


if __name__ == "__main__":
    from roberta_command import parser, train

    flags = parser(__doc__)
    flags.add_argument("--dataframe-size", type=int, default=4096, help="rows worked on at once")
    args = flags.parse_args()
    transform = RobertaTransform()
    pipe = batches(transform, args.data, args.split, args.batch_size, args.dataframe_size)
    loader = DataLoader(pipe, batch_size=None, num_workers=args.num_workers)
    train(((batch.tokens, batch.labels) for batch in loader), args.train_steps)
