"""Reads autograd's graph."""

from torch import Tensor


def parameters_reached_by(loss: Tensor) -> set[Tensor]:
    """The leaves that a backward pass from `loss` would give a gradient."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
