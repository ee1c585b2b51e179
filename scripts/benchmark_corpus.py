"""Prepares the same documents in each format, at one size and at ten times that: peak memory, speed and cores used.

    python scripts/benchmark_corpus.py --megabytes 40
    python scripts/benchmark_corpus.py --megabytes 4 --formats parquet --tokenizer distilbert/distilgpt2

The documents are random stretches of Python's standard library. The Parquet file is a single row group, the worst case.
"""

import argparse
import bz2
import functools
import gzip
import json
import lzma
import os
import random
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from _bench import processor

FORMATS = ["txt", "jsonl", "csv", "tsv", "parquet", "jsonl.gz", "jsonl.zst", "txt.xz", "txt.bz2"]
DOCUMENT_CHARACTERS = 2000


def write(file: Path, megabytes: int) -> None:
    import pandas
    import pyarrow

    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source, generator = "".join(module.read_text("utf-8") for module in library), random.Random(0)
    starts = (generator.randrange(len(source)) for _ in range(megabytes * 10**6 // DOCUMENT_CHARACTERS))
    documents = [f"#{source[start : start + DOCUMENT_CHARACTERS]}" for start in starts]
    table, plain = (
        pandas.DataFrame({"text": documents}),
        file.with_suffix(file.suffixes[0] if file.suffixes[1:] else ""),
    )
    {
        ".txt": lambda: plain.write_text("\n\n".join(documents), "utf-8"),
        ".jsonl": lambda: table.to_json(plain, orient="records", lines=True),
        ".csv": lambda: table.to_csv(plain),
        ".tsv": lambda: table.to_csv(plain, sep="\t"),
        ".parquet": lambda: table.to_parquet(plain, row_group_size=len(table)),
    }[file.suffixes[0]]()
    openers = {
        ".gz": functools.partial(gzip.open, mode="wb", compresslevel=1),
        ".bz2": functools.partial(bz2.open, mode="wb"),
        ".xz": functools.partial(lzma.open, mode="wb", preset=0),
        ".zst": functools.partial(pyarrow.CompressedOutputStream, compression="zstd"),
    }
    with plain.open("rb") as content, openers.get(file.suffix, functools.partial(open, mode="wb"))(str(file)) as packed:
        shutil.copyfileobj(content, packed)


def prepare(file: Path, tokenizer: str) -> None:
    from trainer.data.text import text

    warm_up = file.with_name("warm_up.txt")  # so that importing transformers is not timed
    warm_up.write_text("some words " * 1000)
    text(warm_up, tokenizer)
    started, processor_time = time.perf_counter(), time.process_time()
    fingerprint = text(file, tokenizer).fingerprint
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(json.dumps([peak, seconds, (time.process_time() - processor_time) / seconds, fingerprint]))


def measure(suffix: str, megabytes: int, tokenizer: str) -> list:
    """Each stage has a process of its own, and this one stays small, since a child inherits its parent's peak."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--megabytes={megabytes}", f"--tokenizer={tokenizer}"]
        subprocess.run([*command, f"--write={folder}/corpus.{suffix}"], check=True)
        environment = os.environ | {"TRAINER_CACHE": f"{folder}/cache"}
        return json.loads(subprocess.check_output([*command, f"--prepare={folder}/corpus.{suffix}"], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=40, help="of text in the smaller corpus")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write(args.write, args.megabytes)
    if args.prepare:
        return prepare(args.prepare, args.tokenizer)
    sizes = args.megabytes, 10 * args.megabytes
    print(f"{args.tokenizer}; {processor()}. Speed, cores and fingerprint are those of the larger corpus.")
    print(
        f"{'format':10}",
        *(f"peak MB at {size:4} MB" for size in sizes),
        "  MB/s",
        "cores busy",
        "fingerprint",
        sep="  ",
    )
    for suffix in args.formats:
        (small, *_), (large, seconds, cores, fingerprint) = (measure(suffix, size, args.tokenizer) for size in sizes)
        print(
            f"{suffix:10}  {small:18.0f}  {large:18.0f}  {sizes[1] / seconds:6.1f}  {cores:10.2f}  {fingerprint}",
            flush=True,
        )


if __name__ == "__main__":
    main()
