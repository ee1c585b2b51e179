"""The `trainer-generate` command: continues a prompt with a trained language model."""

import argparse
import math

from trainer.cli import command
from trainer.errors import UsageError
from trainer.tracking.console import say

_RANGES = {"length": (0, math.inf), "temperature": (0, math.inf), "top_k": (1, math.inf), "seed": (0, 2**63)}


@command
def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("trainer-generate", description="Continue a prompt with a trained language model.")
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--length", type=int, default=200, help="tokens to add (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest (default: %(default)s)")
    parser.add_argument("--top-k", type=int, help="draw from this many likeliest tokens only (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same text (default: %(default)s)")
    parser.add_argument("--ema", action="store_true", help="the EMA weights in place of the raw ones")
    parser.add_argument("--base", metavar="NAME", help="where the base of a LoRA run is now, if it has moved")
    arguments = parser.parse_args(words)
    for name, (low, high) in _RANGES.items():
        value = getattr(arguments, name)
        if value is not None and not low <= value < high:
            below = "" if high == math.inf else f" and below {high}"
            raise UsageError(f"--{name.replace('_', '-')} {value} must be a number, at least {low}{below}.")
    say(_continued(arguments))
    return 0


def _continued(arguments: argparse.Namespace) -> str:
    from trainer.export.load import Info, read_run, trained_model
    from trainer.tasks.generate import generate

    path, state = read_run(arguments.source, arguments.base)
    info = Info(path, state)
    if "tokenizer" not in info:
        raise UsageError(
            f"{path} names no tokenizer: the run had data={state['config']['choices']['data']}. This command is "
            "for language models trained on data=text, chat, python_source, or tokens with data.tokenizer."
        )
    tokenizer = info.tokenizer()
    prompt, ends = tokenizer.encode_prompt(arguments.prompt), info.get("answer_ends", [])
    if "chat_template" in info:
        from trainer.data.text.chat_template import ChatTemplate

        prompt = ChatTemplate(info.hugging_face_tokenizer()).prompt(arguments.prompt)
    if not prompt:
        raise UsageError("The prompt is empty. Give at least one character to go on from.")
    tokens = generate(
        trained_model(path, state, arguments.ema),
        prompt,
        arguments.length,
        block_size=info["block_size"],
        vocab_size=tokenizer.vocab_size,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        seed=arguments.seed,
        ends=ends,
    )
    return tokenizer.decode(tokens[len(prompt) :] if ends else tokens)
