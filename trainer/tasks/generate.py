"""Samples from a language model, one token at a time."""

from collections.abc import Sequence

import torch
from torch import nn

from trainer.config.instantiate import parameters
from trainer.tasks.batches import is_transformers, predict


@torch.no_grad()
def generate(
    model: nn.Module,
    prompt: Sequence[int],
    length: int,
    *,
    block_size: int,
    vocab_size: int,
    temperature: float = 0.7,
    top_k: int | None = None,
    seed: int = 0,
    ends: Sequence[list[int]] = (),
) -> list[int]:
    """Returns `prompt` and `length` more tokens, each drawn from what the model makes of the last `block_size`.

    It stops before the first of the token sequences `ends`. A `temperature` of 0 takes the likeliest token.
    torch's global generator is not used.
    """
    tokens, device = list(prompt), next(model.parameters()).device
    generator, cache = torch.Generator().manual_seed(seed), None
    keyword = "cache" if "cache" in parameters(model.forward) else "past_key_values"  # transformers has renamed it
    for _ in range(length):
        if is_transformers(model) and len(tokens) <= block_size:  # a window that has moved on has other keys
            new = tokens if cache is None else tokens[-1:]
            outputs = model(torch.tensor([new], device=device), **{keyword: cache}, use_cache=True)
            scores, cache = outputs.logits, outputs.get(keyword)
        else:
            scores = predict(model, (torch.tensor([tokens[-block_size:]], device=device),))  # (1, T, V)
        logits = scores[0, -1, :vocab_size].float().cpu()  # (V,), less a padded vocabulary's rows
        if top_k is not None and top_k < len(logits):
            logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            probabilities = ((logits - logits.max()) / temperature).softmax(0)
            tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        for end in ends:
            if tokens[len(prompt) :][-len(end) :] == end:
                return tokens[: -len(end)]
    return tokens
