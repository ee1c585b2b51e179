"""Preference tuning by DPO (Rafailov et al., arXiv 2305.18290) with LoRA. The rows are made up.

trainer-train --config-dir conf experiment=brief hydra.run.dir=runs/brief
trainer-generate runs/brief "What is the capital of Peru?" --temperature 0
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft.helpers import rescale_adapter_scale
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from trainer.loading import Splits

Answer = tuple[Tensor, Tensor]  # the tokens of a prompt with an answer, and the same with -100 for the prompt's


def pairs(path: str, val_path: str, tokenizer: str) -> Splits:
    """Rows of a `prompt`, and a `chosen` and a `rejected` answer to it."""
    encoder = AutoTokenizer.from_pretrained(tokenizer)

    def answer(prompt: str, text: str) -> Answer:
        talk = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        asked = encoder.apply_chat_template(talk[:1], add_generation_prompt=True, return_dict=True)["input_ids"]
        tokens = torch.tensor(encoder.apply_chat_template(talk, return_dict=True)["input_ids"])
        if tokens[: len(asked)].tolist() != asked:
            raise ValueError(f"The chat template of {tokenizer} does not write an answer after the prompt for it.")
        return tokens, tokens.masked_fill(torch.arange(len(tokens)) < len(asked), -100)

    def read(file: str) -> list[tuple[Answer, Answer]]:
        rows = map(json.loads, Path(file).read_text(encoding="utf-8-sig").splitlines())
        return [(answer(row["prompt"], row["chosen"]), answer(row["prompt"], row["rejected"])) for row in rows]

    # What `trainer-generate` and `trainer-export` need to know.
    inference = {
        "tokenizer": tokenizer,
        "chat_template": True,
        "block_size": 1024,
        "answer_ends": [[encoder.eos_token_id]],
    }
    return Splits(read(path), read(val_path), sizes={"vocab_size": len(encoder)}, inference=inference)


def collate(samples: list[tuple[Answer, Answer]]) -> Answer:
    """The B chosen answers and then the B rejected ones: both (2 B, T). No token attends to the padding after it."""
    tokens, targets = zip(*(sample[side] for side in (0, 1) for sample in samples), strict=True)
    return pad_sequence(list(tokens), batch_first=True), pad_sequence(list(targets), True, -100)


def log_likelihoods(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    logits = model(tokens[:, :-1]).logits  # (2 B, T - 1, V)
    is_answer = targets[:, 1:] != -100
    each = -F.cross_entropy(logits[is_answer].float(), targets[:, 1:][is_answer], reduction="none")
    return each.new_zeros(is_answer.shape).masked_scatter(is_answer, each).sum(1)  # (2 B,)


def dpo(
    model: nn.Module, batch: Answer, beta: float = 0.1, sft_weight: float = 0.0
) -> tuple[Tensor, int, dict[str, Any]]:
    """The reference is the model without its adapters, so it takes no memory of its own.

    DPO alone may lower the likelihood of both answers. `sft_weight` holds up the chosen one's, in training only.
    """
    with torch.no_grad(), rescale_adapter_scale(model, 0.0):
        reference = log_likelihoods(model, *batch)
    likelihoods = log_likelihoods(model, *batch)
    chosen, rejected = (beta * (likelihoods - reference)).chunk(2)  # the rewards, each (B,)
    margins, per_token = chosen - rejected, likelihoods / (batch[1] != -100).sum(1)
    loss = -F.logsigmoid(margins).sum() - model.training * sft_weight * per_token[: len(margins)].sum()
    return loss, len(margins), {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
