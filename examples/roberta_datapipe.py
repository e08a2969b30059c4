"""RoBERTa batches from SST-2 in torchtext's steps, on batches of lists.

A torchtext script needs other imports and `load_vocab`; the rest stays.
"""

from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import nn

import feedline.text.functional as F
import feedline.text.transforms as T
from feedline import DataLoader, Pipe
from feedline.text import SST2, load_vocab


class RobertaTransform(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        gpt2 = partial(hf_hub_download, "openai-community/gpt2")
        self.tokenizer = T.GPT2BPETokenizer(gpt2("vocab.json"), gpt2("merges.txt"))
        self.vocab = T.VocabTransform(load_vocab("FacebookAI/roberta-base"))
        self.add_bos = T.AddToken(token=0, begin=True)
        self.add_eos = T.AddToken(token=2, begin=False)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        tokens = self.tokenizer(batch["text"])
        tokens = F.truncate(tokens, max_seq_len=254)
        tokens = self.vocab(tokens)
        batch["tokens"] = self.add_eos(self.add_bos(tokens))
        return batch


def batches(
    transform: RobertaTransform, data: Path | None, split: str, batch_size: int
) -> Pipe[Any]:
    pipe: Pipe[Any] = (
        SST2(data, split)
        .batch(batch_size)
        .rows2columnar(["text", "label"])
        .map(transform)
        .map(partial(F.to_tensor, padding_value=1), input_col="tokens")
        .map(F.to_tensor, input_col="label")
    )
    return pipe


if __name__ == "__main__":
    from roberta_command import parser, train

    args = parser(__doc__).parse_args()
    pipe = batches(RobertaTransform(), args.data, args.split, args.batch_size)
    loader = DataLoader(pipe, batch_size=None, num_workers=args.num_workers)
    train(((batch["tokens"], batch["label"]) for batch in loader), args.train_steps)
