"""What a model's structure says about its parameters."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import Tensor, nn

# How a matrix is stored. UNKNOWN is for one that belongs to no layer known here, such as an embedding.
OUT_IN, IN_OUT, UNKNOWN = "out_in", "in_out", "unknown"

_QKV_NAME = re.compile(r"(^|\.)(in_proj_weight|(\w*qkv\w*|c_attn)(\.weight)?)$", re.IGNORECASE)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and DistributedDataParallel."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def is_matrix(p: Tensor) -> bool:
    """Whether Muon can take it, flattened to two dimensions."""
    return p.ndim >= 2 and p.numel() > 0 and p.is_floating_point()


def layouts(root: nn.Module) -> dict[Tensor, str]:
    """The weights of linear, convolution and attention layers, and how each is stored."""
    found: dict[Tensor, str] = {}
    for module in root.modules():
        names, layout = ["weight"], OUT_IN
        if isinstance(module, nn.MultiheadAttention):
            names = ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
        elif isinstance(module, nn.modules.conv._ConvNd):
            layout = IN_OUT if module.transposed else OUT_IN
        elif type(module).__name__ == "Conv1D":  # Hugging Face's, known by name to avoid importing it
            layout = IN_OUT
        elif not isinstance(module, nn.Linear):
            continue
        found |= {p: layout for name, p in module.named_parameters(recurse=False) if name in names}
    return found


def embeddings(root: nn.Module) -> set[Tensor]:
    tables = (module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {p for table in tables for p in table.parameters(recurse=False)}


def head(model: nn.Module) -> set[Tensor]:
    """The parameters of the output layer."""
    for method in ("get_output_embeddings", "get_classifier"):
        named = getattr(model, method, lambda: None)()
        # A distilled model names two heads.
        layers = [m for m in (named if isinstance(named, tuple | list) else [named]) if isinstance(m, nn.Module)]
        if layers:
            return {p for layer in layers for p in layer.parameters()}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return set(linears[-1].parameters()) if linears else set()


def exempt_from_decay(root: nn.Module) -> set[Tensor]:
    exempt: set[Tensor] = {p for name, p in _all_names(root) if p.ndim <= 1 or f".{name}".endswith(".bias")}
    for module, names in _answers(root, "no_weight_decay"):
        exempt |= {p for name, p in _all_names(module) if any(fnmatchcase(name, n) for n in names)}
    for module, words in _answers(root, "no_weight_decay_keywords"):
        exempt |= {p for name, p in _all_names(module) if any(word in name for word in words)}
    return exempt


def qkv_dim(name: str, p: Tensor) -> int | None:
    """The dimension along which a weight holds query, key and value as three square matrices, if it does."""
    if not _QKV_NAME.search(name):
        return None
    rows, columns = len(p), p.numel() // len(p)
    if rows == 3 * columns:
        return 0
    return 1 if p.ndim == 2 and columns == 3 * rows else None


def _all_names(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return module.named_parameters(remove_duplicate=False)


def _answers(module: nn.Module, method: str) -> Iterator[tuple[nn.Module, list[str]]]:
    """Ask the outermost modules that have the method, so that a wrapped model is still heard."""
    if callable(ask := getattr(module, method, None)):
        answer = ask() or ()
        yield unwrap(module), [answer] if isinstance(answer, str) else list(answer)
    else:
        for child in module.children():
            yield from _answers(child, method)
