"""Takes a language model with a large vocabulary apart into its body and its head, where that changes no logit."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.tasks.batches import call, misfit, predict, targets_of
from trainer.tasks.chunked_loss import Squash, chunked_cross_entropy

_LARGE_VOCABULARY = 4096
_TOKENS_TRIED = 8


class LargeHead:
    """Computes a model's loss from its hidden states, once `examine` has shown that this gives the model's own logits.

    That is tried for the shipped GPT and for transformers' models. Some of those scale or soft-cap what their head
    returns, under config keys of many names, so the function is measured. A model that does anything else stays whole.
    """

    def __init__(self) -> None:
        self._kind: type | None = None
        self._squash = Squash()

    @torch.no_grad()
    def examine(self, model: nn.Module, batch: Any) -> None:
        """The model must be in eval mode."""
        self._kind, head, start = None, _plain_head(model), _first_tokens(batch)
        if head is None or head.out_features < _LARGE_VOCABULARY or start is None:
            return
        if (squash := _measured_squash(model, head, start)) is not None:
            self._kind, self._squash = type(model), squash

    def vocabulary(self, model: nn.Module) -> int | None:
        """The size of the head, if this object can compute the model's loss."""
        head = _plain_head(model) if type(model) is self._kind else None
        return None if head is None else head.out_features

    def __call__(self, model: nn.Module, batch: Any, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """Returns the summed loss and, in evaluation, the number of right guesses."""
        hidden, head = _hidden(model, batch), _plain_head(model)  # (B, T, C)
        assert head is not None
        if hidden.shape[:-1] != targets.shape:
            raise misfit(hidden, targets, "one target for each token")
        # Compiled, the loop over chunks would be unrolled, and made anew for every number of targets.
        # torch 2.11 also gives it zero gradients, and may compile it although this very function is not compiled.
        may_compile = "torch._dynamo" in sys.modules
        loss = torch.compiler.disable(chunked_cross_entropy) if may_compile else chunked_cross_entropy
        return loss(hidden, head, targets, self._squash, smoothing, model.training)


def _plain_head(model: Any) -> nn.Linear | None:
    """None if anything but the known code would run in a call of the model or of its head."""
    origin = getattr(model.forward, "__module__", None) or ""
    if origin == "trainer.models.gpt":
        head = model.head
    elif origin.startswith("transformers.") and model.base_model is not model:
        head = model.get_output_embeddings()
    else:
        return None
    # torch has no public way to ask for a module's hooks.
    if type(head) is not nn.Linear or any(part._forward_hooks or part._forward_pre_hooks for part in (model, head)):
        return None
    return head


def _hidden(model: Any, batch: Any) -> Tensor:
    """What goes into the head: (B, T, C)."""
    return call(model.hidden_states, batch) if hasattr(model, "hidden_states") else call(model.base_model, batch)[0]


def _first_tokens(batch: Any) -> Any:
    """The start of a batch whose every part has one value a token. None for any other."""
    targets = targets_of(batch)
    parts = dict(batch) if isinstance(batch, Mapping) else dict(enumerate(batch))
    if targets.ndim != 2 or targets.is_floating_point():
        return None
    if any(getattr(part, "shape", None) != targets.shape for part in parts.values()):
        return None
    parts = {key: part[:, :_TOKENS_TRIED].contiguous() for key, part in parts.items()}
    return parts if isinstance(batch, Mapping) else tuple(parts.values())


def _measured_squash(model: nn.Module, head: nn.Linear, batch: Any) -> Squash | None:
    """Puts known values in place of the head's output, and fits what the model makes of them."""
    vocabulary, inputs = head.out_features, []
    # Tiny for the scale, huge for the cap, and a ramp through all that a logit may be.
    known = torch.cat([torch.tensor([2.0**-20, 2.0**30]), torch.linspace(-9, 9, vocabulary - 2).sinh()])  # (V,)
    known = known.to(head.weight)

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs.append(arguments[0])
        return known.expand_as(output).clone()

    with head.register_forward_hook(replace):
        logits = predict(model, batch)  # (B, T, V)
    if len(inputs) != 1 or logits.shape != (*targets_of(batch).shape, vocabulary) or logits.is_meta:
        return None
    try:
        hidden = _hidden(model, batch)
    except (TypeError, ValueError, NotImplementedError):  # the body takes other arguments than the model
        return None
    if hidden.shape != inputs[0].shape or not torch.allclose(hidden, inputs[0], rtol=1e-5, atol=1e-6):
        return None
    scale, top = float(logits[0, 0, 0] / known[0]), float(logits[0, 0, 1])
    for squash in (Squash(scale), Squash(scale, top)):
        if top > 0 and torch.allclose(logits, squash.apply_(known.to(logits, copy=True)), rtol=1e-5, atol=0):
            return squash
    return None
