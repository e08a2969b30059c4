import json
import re

import tokenizers
import torch

from examples import pretrain


def test_stopping_and_resuming_gives_identical_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    words = ["<|endoftext|>", *"abcdefgh"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "a")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    books, news = tmp_path / "books.txt", tmp_path / "news.jsonl"
    books.write_text("".join("a b c d " * (1 + n % 5) + "\n" for n in range(20)))
    news.write_text("".join(json.dumps({"text": "h g f e " * (1 + n)}) + "\n" for n in range(3)))

    def train(name, steps, workers):
        options = f"--length 12 --batch-size 4 --save-every 1 --steps {steps}".split()
        paths = ["--tokenizer", str(tmp_path), "--checkpoint", str(tmp_path / name)]
        pretrain.main([str(books), str(news), *options, *paths, "--num-workers", str(workers)])
        losses = re.findall(r"loss (\S+)", capsys.readouterr().out)
        return list(map(float, losses)), torch.load(tmp_path / name)["model"]

    losses, unbroken = train("unbroken.pt", 16, workers=0)
    before, _ = train("broken.pt", 7, workers=2)
    after, resumed = train("broken.pt", 16, workers=1)
    assert before + after == losses
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
