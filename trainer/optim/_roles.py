"""What a model's structure says about its parameters."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import Tensor, nn

from trainer.torch_internals import uncompiled

# How a matrix is stored. UNKNOWN is for one that belongs to no layer known here, such as an embedding.
OUT_IN, IN_OUT, UNKNOWN = "out_in", "in_out", "unknown"

_QKV_NAME = re.compile(r"(^|\.)(in_proj_weight|(\w*qkv\w*|c_attn)(\.weight)?)$", re.IGNORECASE)
# Where torch's parametrizations, and its older weight_norm, spectral_norm and pruning, move a parameter to.
_MOVED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$|(weight|bias)_(?:g|v|orig)$")
_OUT_IN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_IN_OUT_LAYERS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and DistributedDataParallel."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return model if uncompiled(model) is model else unwrap(uncompiled(model))


def is_matrix(p: Tensor) -> bool:
    """Whether Muon can take it, flattened to two dimensions."""
    return p.ndim >= 2 and p.numel() > 0 and p.is_floating_point()


def layouts(root: nn.Module) -> dict[Tensor, str]:
    """The weights of linear, convolution and attention layers, and how each is stored."""
    found: dict[Tensor, str] = {}
    for module in root.modules():
        if isinstance(module, nn.MultiheadAttention):
            for name in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
                found |= dict.fromkeys(_matrices(module, name), OUT_IN)
        elif isinstance(module, _OUT_IN_LAYERS):
            found |= dict.fromkeys(_matrices(module, "weight"), OUT_IN)
        # Hugging Face's Conv1D is known by name, to avoid importing it.
        elif isinstance(module, _IN_OUT_LAYERS) or any(kind.__name__ == "Conv1D" for kind in type(module).__mro__):
            found |= dict.fromkeys(_matrices(module, "weight"), IN_OUT)
    return found


def _matrices(layer: nn.Module, name: str) -> list[Tensor]:
    """The parameters that hold a layer's weight, less any gain: weight_norm's has the shape (out, 1).

    The weight itself is not computed, because that would move spectral_norm's estimate.
    """
    parts = [p for alias, p in _aliases(layer) if alias == name]
    direction = max(reversed(parts), key=Tensor.numel, default=None)
    return [p for p in parts if p is direction or sum(side > 1 for side in p.shape) >= 2]


def _plain_name(name: str) -> str:
    """The name that a parameter would have without its parametrization."""
    return _MOVED.sub(r"\1\2", name)


def embeddings(root: nn.Module) -> set[Tensor]:
    tables = (module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {p for table in tables for p in _matrices(table, "weight")}


def head(model: nn.Module) -> set[Tensor]:
    """The parameters of the output layer."""
    for method in ("get_output_embeddings", "get_classifier"):
        named = getattr(model, method, lambda: None)()
        # A distilled model names two heads.
        layers = [m for m in (named if isinstance(named, tuple | list) else [named]) if isinstance(m, nn.Module)]
        if layers:
            return {p for layer in layers for p in layer.parameters()}
    # A Linear inside a parametrization only helps to make another layer's weight.
    linears = [m for name, m in model.named_modules() if isinstance(m, nn.Linear) and "parametrizations." not in name]
    return set(linears[-1].parameters()) if linears else set()


def exempt_from_decay(root: nn.Module) -> set[Tensor]:
    exempt: set[Tensor] = {p for name, p in _aliases(root) if p.ndim <= 1 or f".{name}".endswith(".bias")}
    for module, names in _answers(root, "no_weight_decay"):
        exempt |= {p for name, p in _aliases(module) if any(fnmatchcase(name, n) for n in names)}
    for module, words in _answers(root, "no_weight_decay_keywords"):
        exempt |= {p for name, p in _aliases(module) if any(word in name for word in words)}
    return exempt


def qkv_dim(name: str, p: Tensor) -> int | None:
    """The dimension along which a weight holds query, key and value as three square matrices, if it does."""
    if not _QKV_NAME.search(_plain_name(name)):
        return None
    rows, columns = len(p), p.numel() // len(p)
    if rows == 3 * columns:
        return 0
    return 1 if p.ndim == 2 and columns == 3 * rows else None


def _aliases(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Each parameter under all the names that it is tied under, with and without its parametrization."""
    named = module.named_parameters(remove_duplicate=False)
    return [(alias, p) for name, p in named for alias in (name, _plain_name(name))]


def _answers(module: nn.Module, method: str) -> Iterator[tuple[nn.Module, list[str]]]:
    """Ask the outermost modules that have the method, so that a wrapped model is still heard."""
    if callable(ask := getattr(module, method, None)):
        answer = ask() or ()
        yield unwrap(module), [answer] if isinstance(answer, str) else list(answer)
    else:
        for child in module.children():
            yield from _answers(child, method)
