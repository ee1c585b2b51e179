"""Takes a language model with a large vocabulary apart into its body and its head, where that changes no logit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.instantiate import own_method
from trainer.tasks.batches import call, is_transformers, misfit, predict, targets_of
from trainer.tasks.chunked_loss import Squash, chunked_cross_entropy
from trainer.torch_internals import has_forward_hooks

_LARGE_VOCABULARY = 4096
_TOKENS_TRIED = 8


class LargeHead:
    """Computes a model's loss from its hidden states, once `examine` has shown that this gives the model's own logits.

    That is tried for transformers' models, and for any with `hidden_states(...)` and `get_output_embeddings()`.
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
        if _gives_own_logits(model, head, squash := _stated_squash(model), start):
            self._kind, self._squash = type(model), squash

    @property
    def is_used(self) -> bool:
        return self._kind is not None

    def vocabulary(self, model: nn.Module) -> int | None:
        """The size of the head, if this object can compute the model's loss."""
        head = _plain_head(model) if type(model) is self._kind else None
        return None if head is None else head.out_features

    def __call__(
        self, model: nn.Module, batch: Any, targets: Tensor, smoothing: float, z_loss: float, context: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the summed loss and, in evaluation, the number of right guesses."""
        hidden, head = _hidden(model, batch), _plain_head(model)  # (B, T, C)
        assert head is not None
        if hidden.shape[:-1] != targets.shape:
            raise misfit(hidden, targets, "one target for each token")
        return chunked_cross_entropy(hidden, head, targets, self._squash, smoothing, model.training, z_loss, context)


def _plain_head(model: Any) -> nn.Linear | None:
    """None if anything but the known code would run in a call of the model or of its head."""
    if not (own_method(model, "hidden_states") or (is_transformers(model) and model.base_model is not model)):
        return None
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return head if type(head) is nn.Linear and not any(map(has_forward_hooks, (model, head))) else None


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
    return parts if isinstance(batch, Mapping) else getattr(batch, "_make", tuple)(parts.values())


def _stated_squash(model: nn.Module) -> Squash:
    """What a config of transformers says that the model does to its head's output."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return Squash(scale, getattr(config, "final_logit_softcapping", None))


def _gives_own_logits(model: nn.Module, head: nn.Linear, squash: Squash, batch: Any) -> bool:
    """Whether the body, the head and `squash` are all that the model does.

    The head's output is replaced by a ramp through all that a logit may become, as a cap would not show on small ones.
    """
    ramp, inputs = torch.linspace(-9, 9, head.out_features).sinh().to(head.weight), []  # (V,)

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inputs.append(arguments[0])
        return ramp.expand_as(output).clone()

    with head.register_forward_hook(replace):
        logits = predict(model, batch)  # (B, T, V)
    if len(inputs) != 1 or logits.shape != (*targets_of(batch).shape, len(ramp)) or logits.is_meta:
        return False
    try:
        hidden = _hidden(model, batch)
    except (TypeError, ValueError, NotImplementedError):  # the body takes other arguments than the model
        return False
    return (
        hidden.shape == inputs[0].shape
        and torch.allclose(hidden, inputs[0], rtol=1e-5, atol=1e-6)
        and torch.allclose(logits, squash.apply_(ramp.to(logits, copy=True)), rtol=1e-5, atol=0)
    )
