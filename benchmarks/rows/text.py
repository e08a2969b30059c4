"""From a text file to token tensors. Nothing is remembered: every pass is a new process's first."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from benchmarks.rows import prose
from benchmarks.rows.loaders import INLINE, PROCESSES, Passes, ours, scratch
from benchmarks.spec import CORES, Contender, Job, Loader, Role, Row, Unavailable
from benchmarks.targets import faster

MODEL = "FacebookAI/roberta-base"
PAD, EOS = 1, 2

FEEDLINE = (
    "feedline.text",
    "tokenizers",
    "pyarrow.compute",
    "pyarrow.csv",
    "pyarrow.json",
    "fsspec",
)
DATASETS = ("datasets", "transformers.data.data_collator", "transformers.tokenization_utils_fast")


def fetch_tokenizer(job: Job) -> None:
    try:
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), job.folder / "tokenizer.json")
    except (ImportError, OSError) as error:
        raise Unavailable(f"cannot fetch the tokenizer of {MODEL}: {error}") from None


def write_sentences(job: Job, rows: list[tuple[str, int]]) -> None:
    fetch_tokenizer(job)
    lines = ["sentence\tlabel\n", *(f"{text}\t{label}\n" for text, label in rows)]
    (job.folder / "train.tsv").write_text("".join(lines), encoding="utf-8")


def write_sst2(job: Job) -> str:
    write_sentences(job, rows := prose.sst2(job))
    return prose.describe("SST-2", [text for text, _ in rows])


def write_prose(job: Job) -> str:
    texts = prose.paragraphs(job.shape.samples)
    write_sentences(job, [(text, index % 2) for index, text in enumerate(texts)])
    return prose.describe("Docstrings of Python's standard library", texts)


def write_documents(job: Job) -> str:
    fetch_tokenizer(job)
    pool, rng = prose.paragraphs(10**6), np.random.default_rng(0)
    sizes = rng.geometric(1 / job.shape.paragraphs, job.shape.samples)
    texts = [" ".join(pool[index] for index in rng.integers(len(pool), size=n)) for n in sizes]
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (job.folder / "documents.jsonl").write_text("".join(lines))
    return prose.describe("Documents drawn from the standard library's docstrings", texts)


def feedline_tokenizer(job: Job, **options: Any) -> Any:
    import feedline as fl

    return fl.text.Tokenizer.from_file(job.folder / "tokenizer.json", **options)


def library_tokenizer(job: Job) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(job.folder / "tokenizer.json"))


def transformers_tokenizer(job: Job) -> Any:
    from transformers import PreTrainedTokenizerFast

    file = str(job.folder / "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")  # type: ignore[no-untyped-call]


def sentences_feedline(job: Job, tokenize: Any, **setting: Any) -> Loader:
    import feedline as fl

    batches = (
        fl.read_csv(job.folder / "train.tsv")
        .map(tokenize, input_col="sentence", output_col="input_ids")
        .batch(job.shape.batch)
        .collate(pad={"input_ids": PAD})
    )
    return fl.DataLoader(batches, **setting)


def ported(form: str) -> list[Contender]:
    """The pipeline of one of the step-by-step examples, as it stands."""
    name = f"examples.roberta_{form}"

    def build(job: Job, transform: Any, **setting: Any) -> Loader:
        import feedline as fl

        batches = import_module(name).batches(transform, job.folder, "train", job.shape.batch)
        return fl.DataLoader(batches, batch_size=None, **setting)

    return ours(
        build, needs=(*FEEDLINE, name), setup=lambda job: import_module(name).RobertaTransform()
    )


def read_sentences(job: Job) -> Any:
    from datasets import Dataset

    path = str(job.folder / "train.tsv")
    return Dataset.from_csv(path, cache_dir=scratch(job), sep="\t", quoting=3, na_filter=False)


def encoder(job: Job, tokenizer: Any, **options: Any) -> Callable[[list[str]], Any]:
    limit = job.shape.max_length
    return partial(
        tokenizer, truncation=True, max_length=limit, return_attention_mask=False, **options
    )


def sentences_mapped(job: Job, tokenizer: Any, **setting: Any) -> Loader:
    """The recipe of Hugging Face's guides: a batched `map`, then a padding collator."""
    from transformers import DataCollatorWithPadding

    rows = read_sentences(job).map(
        encoder(job, tokenizer),
        batched=True,
        input_columns="sentence",
        remove_columns="sentence",
        new_fingerprint="tokens",  # Spares it from hashing the tokenizer.
    )
    collate = DataCollatorWithPadding(tokenizer)
    return torch.utils.data.DataLoader(rows, job.shape.batch, collate_fn=collate, **setting)


def sentences_per_batch(job: Job, tokenizer: Any) -> Loader:
    """Skips the `map` and the collator: reads slices of the table and tokenizes each."""
    rows, encode = read_sentences(job), encoder(job, tokenizer, padding=True, return_tensors="np")
    return Passes(
        lambda: (
            {
                "input_ids": torch.from_numpy(encode(batch["sentence"])["input_ids"]),
                "label": torch.tensor(batch["label"]),
            }
            for batch in rows.iter(job.shape.batch)
        )
    )


def tokenizer_and_texts(job: Job) -> Any:
    lines = (job.folder / "train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    return library_tokenizer(job), [line.partition("\t")[0] for line in lines]


def tokenize_alone(job: Job, loaded: Any) -> Loader:
    tokenizer, texts = loaded

    def run() -> Iterator[Any]:
        for start in range(0, len(texts), 4096):
            zeros = np.zeros(len(tokenizer.encode_batch_fast(texts[start : start + 4096])))
            yield {"input_ids": zeros, "label": zeros}

    return Passes(run)


def tokens_and_labels(batch: Any) -> Any:
    """The pipelines differ in their names for the two columns, and in integer width."""
    fields = batch._asdict() if isinstance(batch, tuple) else batch
    return [
        np.asarray(next(fields[name] for name in names if name in fields), np.int64)
        for names in (("input_ids", "tokens"), ("label", "labels"))
    ]


def packed_feedline(job: Job, tokenize: Any, **setting: Any) -> Loader:
    import feedline as fl

    batches = (
        fl.read_jsonl(job.folder / "documents.jsonl")
        .map(tokenize, input_col="text")
        .pack(job.shape.length, "text", eos=EOS)
        .batch(job.shape.batch)
        .collate()
    )
    return fl.DataLoader(batches, **setting)


def packed_datasets(job: Job, tokenizer: Any) -> Loader:
    """datasets has no packing, so NumPy cuts its flat column of tokens."""
    from datasets import Dataset

    def encode(texts: list[str]) -> dict[str, Any]:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {"tokens": [[*encoding.ids, EOS] for encoding in encodings]}

    documents = Dataset.from_json(str(job.folder / "documents.jsonl"), cache_dir=scratch(job))
    documents = documents.map(
        encode, batched=True, input_columns="text", remove_columns="text", new_fingerprint="tokens"
    )
    flat = documents.data["tokens"].combine_chunks().flatten().to_numpy().astype(np.int64)
    rows = np.pad(flat, (0, -len(flat) % job.shape.length)).reshape(-1, job.shape.length)
    return [{"tokens": batch} for batch in torch.from_numpy(rows).split(job.shape.batch)]  # type: ignore[no-untyped-call]


def packed_grain(job: Job, tokenizer: Any, threads: int) -> Any:
    import grain

    def encode(line: str) -> dict[str, Any]:
        # The batch form, which releases the GIL.
        [encoding] = tokenizer.encode_batch_fast(
            [json.loads(line)["text"]], add_special_tokens=False
        )
        return {"tokens": np.array([*encoding.ids, EOS])}

    lines = (job.folder / "documents.jsonl").read_text().splitlines()
    options = grain.ReadOptions(threads, prefetch_buffer_size=64 * threads)
    documents = grain.MapDataset.source(lines).map(encode).to_iter_dataset(options)
    rows = grain.experimental.ConcatThenSplitIterDataset(
        documents, length_struct={"tokens": job.shape.length}
    )
    return rows.batch(job.shape.batch)


SENTENCE_PEERS = [
    Contender(
        "datasets",
        Role.PEER,
        sentences_mapped,
        [INLINE, PROCESSES],
        DATASETS,
        transformers_tokenizer,
    ),
    Contender(
        "datasets iter",
        Role.PEER,
        sentences_per_batch,
        needs=DATASETS,
        setup=transformers_tokenizer,
    ),
]
SENTENCE_CONTENDERS = [
    *ours(
        sentences_feedline,
        needs=FEEDLINE,
        setup=lambda job: feedline_tokenizer(job, max_length=job.shape.max_length),
    ),
    *SENTENCE_PEERS,
    Contender(
        "encode_batch_fast alone",
        Role.REFERENCE,
        tokenize_alone,
        needs=("tokenizers",),
        setup=tokenizer_and_texts,
        quick=False,
    ),
]
SST2_SHAPE = {"samples": 67_349, "max_length": 256, "batch": 16}

sentence_row = partial(Row, content=tokens_and_labels, ordered=True, fresh=True)

ROWS = [
    sentence_row(
        "roberta",
        "the SST-2 file to padded batches of RoBERTa tokens",
        SST2_SHAPE,
        SENTENCE_CONTENDERS,
        faster(15),
        prepare=write_sst2,
    ),
    *(
        sentence_row(
            f"ported {form}",
            f"the same by the steps of examples/roberta_{form}.py",
            SST2_SHAPE,
            [*ported(form), *SENTENCE_PEERS],
            faster(3),
            prepare=write_sst2,
            group="ported roberta",
        )
        for form in ("datapipe", "dataframe")
    ),
    sentence_row(
        "other text",
        "the same on prose in which no paragraph repeats",
        {**SST2_SHAPE, "samples": 10_000},
        SENTENCE_CONTENDERS,
        faster(4),
        prepare=write_prose,
    ),
    Row(
        "packing",
        "JSONL documents to tokenized, packed rows",
        {"samples": 2000, "paragraphs": 10, "length": 2048, "batch": 8},
        [
            *ours(
                packed_feedline,
                needs=FEEDLINE,
                setup=partial(feedline_tokenizer, add_special_tokens=False),
            ),
            Contender("datasets", Role.PEER, packed_datasets, needs=DATASETS),
            Contender(
                "Grain",
                Role.PEER,
                packed_grain,
                [{"threads": 0}, {"threads": CORES}],
                ("grain", "tokenizers"),
            ),
        ],
        faster(3),
        prepare=write_documents,
        setup=library_tokenizer,
        content=lambda batch: np.asarray(batch["tokens"], np.int64),
        ordered=True,
        fresh=True,
    ),
]
