"""How the shipped tasks read a batch, and call a model on it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.instantiate import parameters
from trainer.errors import UsageError
from trainer.loading.datasets import JoinedRows, PackedRows
from trainer.optim.checks import Checks

IGNORE = -100
AUX_WEIGHT = 0.3  # of each auxiliary head's loss, as in GoogLeNet (arXiv 1409.4842)
Result = tuple[Tensor, Tensor | int, dict[str, Tensor]]
check_key = Checks("task.{key}={value!r}", UsageError)


def targets_of(batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        if "labels" not in batch:
            raise UsageError(f"A dict batch needs its target under 'labels'; this one has {', '.join(batch)}.")
        targets = batch["labels"]
    elif isinstance(batch, PackedRows | JoinedRows):
        targets = batch.targets
    else:
        targets = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if not isinstance(targets, Tensor):
        raise UsageError(
            "The shipped tasks need samples of (input, target) with a numeric target, or dicts with 'labels'. "
            "For another structure, give your own task by task._target_."
        )
    return targets


def call(model: Callable[..., Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):  # an encoder-decoder makes its decoder's inputs from the labels
        return model(**{key: value for key, value in batch.items() if key != "labels" or is_encoder_decoder(model)})
    if isinstance(batch, PackedRows):
        return model(batch.inputs, position_ids=batch.positions)
    if isinstance(batch, JoinedRows):
        return model(batch.inputs, position_ids=batch.positions, **_on_documents(model, batch))
    return model(batch if isinstance(batch, Tensor) else batch[0])


def is_transformers(model: Any) -> bool:
    return (getattr(type(model).forward, "__module__", None) or "").startswith("transformers.")


def takes_documents(model: Any) -> bool:
    return is_transformers(model) or _has_parameter(type(model).forward, "documents")


@functools.cache
def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in parameters(function)


def _on_documents(method: Any, batch: JoinedRows) -> dict[str, Any]:
    model = getattr(method, "__self__", method)
    if is_transformers(model):  # given a mask of four axes, which nothing reads, it makes no (N, N) one of its own
        mask = batch.inputs.new_ones((1, 1, 1, 1), dtype=torch.bool)
        return {"documents": batch.documents, "attention_mask": mask, "use_cache": False}
    return {"documents": batch.documents} if takes_documents(model) else {}


def predict(model: nn.Module, batch: Any) -> Tensor:
    return all_heads(model, batch)[0]


def all_heads(model: nn.Module, batch: Any) -> list[Tensor]:
    """The logits, and then those of any auxiliary heads, as torchvision's models return them in training."""
    outputs = call(model, batch)
    if isinstance(outputs, Tensor):
        return [outputs]
    named = outputs if isinstance(outputs, Mapping) else outputs._asdict() if hasattr(outputs, "_asdict") else {}
    logits = named.get("logits", named.get("out", getattr(outputs, "logits", None)))
    if not isinstance(logits, Tensor):
        raise UsageError("The model must return a tensor or an object with logits. Or give your own task.")
    others = (value for name, value in named.items() if name.startswith("aux") and model.training)
    return [logits, *(value for value in others if isinstance(value, Tensor) and value.shape == logits.shape)]


def outside(targets: Tensor, low: int, high: int, ignored: int = IGNORE) -> float | None:
    """A target that is neither in that closed range nor ignored, if there is one. They are on the host."""
    values = (targets.float() if targets.dtype == torch.bfloat16 else targets).numpy(force=True)
    if not values.size or low <= values.min() <= values.max() <= high:
        return None
    wrong = values[~((values >= low) & (values <= high)) & (values != ignored)]
    return float(wrong[0]) if wrong.size else None


def is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def has_labels(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return "labels" in batch
    return not (isinstance(batch, Tensor) or (isinstance(batch, list | tuple) and len(batch) == 1))


def has_no_labels(model: nn.Module, batch: Any) -> bool:
    """Whether this is an evaluation of inputs alone."""
    return not (model.training or has_labels(batch))


def only_predict(model: nn.Module, batch: Any, context: Any, as_preds: Callable[[Tensor], Tensor]) -> Result:
    outputs = at_least_fp32(predict(model, batch))
    if context is not None:
        context.collect(preds=as_preds(outputs))
    return outputs.new_zeros(()), 0, {}


def at_least_fp32(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype in (torch.float32, torch.float64) else outputs.float()


def misfit(outputs: Tensor, targets: Tensor, wanted: str) -> UsageError:
    return UsageError(
        f"The model does not fit the data: it gives shape {tuple(outputs.shape)} for targets of shape "
        f"{tuple(targets.shape)}, and the task needs {wanted}. Choose another model or task."
    )


def any_counted(targets: Tensor, ignored: int = IGNORE) -> bool:
    """Asked of a batch on the host, so that no device has to be waited for to learn of an empty update."""
    values = (targets.float() if targets.dtype == torch.bfloat16 else targets).numpy(force=True)
    return bool(values.size and (values.item(0) != ignored or (values != ignored).any()))
