"""The `trainer-export` command."""

import argparse
from pathlib import Path

from trainer.cli import command
from trainer.files import local_path
from trainer.tracking.console import say


@command
def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("trainer-export", description="Write a run's weights for use elsewhere.")
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", type=Path, metavar="OUT", help="a .safetensors file, or with --hf a new folder")
    parser.add_argument("--ema", action="store_true", help="the EMA weights in place of the raw ones")
    parser.add_argument("--hf", action="store_true", help="a folder for transformers, with the tokenizer; merges LoRA")
    parser.add_argument("--adapter", action="store_true", help="as --hf, but the LoRA adapter alone, as peft saves it")
    parser.add_argument("--base", metavar="NAME", help="where the base of a LoRA run is now, if it has moved")
    parser.add_argument("--module", metavar="NAME", help="a module in place of the model, such as task.teacher")
    arguments = parser.parse_args(words)
    from trainer.export.hugging_face import export_hf
    from trainer.export.safetensors import export
    from trainer.storage.download import local_copy

    source, out = local_copy(arguments.source), local_path(arguments.out, "OUT")
    if arguments.hf or arguments.adapter:
        say(export_hf(source, out, arguments.ema, arguments.adapter, arguments.base, arguments.module))
    else:
        say(export(source, out, arguments.ema, arguments.module))
    return 0
