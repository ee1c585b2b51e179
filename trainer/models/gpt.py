"""A small decoder-only transformer. Shapes: B batch, T time, C channels, H heads, D = C / H, V vocabulary."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from trainer.errors import UsageError
from trainer.loading.datasets import Documents
from trainer.models._checks import MAX_DEPTH, check
from trainer.parallel import compiling
from trainer.tasks.attention import attend_within

_SHORT_CONTEXT = 256  # up to here, the matrix of attention scores is no larger than a block's other activations
_FLEX_HEAD_SIZES = range(16, 257)

Visible = Tensor | BlockMask | Documents | None  # whom each token may attend to. None is all before it


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary positions (Su et al., arXiv 2104.09864). x: (B, T, H, D); turns: (T, 1, D/2, 2), cos and sin."""
    pairs = x.to(turns.dtype).unflatten(-1, (-1, 2))  # (B, T, H, D/2, 2)
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        # One complex product in place of seven kernels. The compiler prefers the real form.
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    else:
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    return turned.flatten(-2).to(x.dtype)


class _Pass(NamedTuple):
    """What all blocks share in one forward pass."""

    turns: Tensor
    scale: float  # of attention's scores
    positions: Tensor | None  # (B, T): each token's place in its document
    visible: Visible


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    """Causal attention. The arguments and the result are (B, H, T, D); k and v may have fewer heads."""
    batch, heads, length, _ = q.shape
    is_grouped = k.shape[1] != heads
    if isinstance(visible, Documents):
        return attend_within(visible, q, k, v, scale)
    if isinstance(visible, BlockMask):
        return flex_attention(q, k, v, block_mask=visible, scale=scale, enable_gqa=is_grouped)
    if (
        q.device.type != "cpu"
        or q.dtype != torch.bfloat16
        or length > _SHORT_CONTEXT
        or is_grouped
        or visible is not None
    ):
        return F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=is_grouped
        )
    # In bf16 on a CPU, the fused kernel's backward pass takes several times as long as these products'.
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))  # (B H, T, D)
    future = q.new_full((length, length), -torch.inf).triu(1)
    scores = torch.baddbmm(future, q, k.mT, alpha=scale)  # (B H, T, T)
    return torch.bmm(scores.softmax(-1), v).unflatten(0, (batch, heads))


def _block_mask(positions: Tensor) -> BlockMask:
    """For FlexAttention, which skips the tiles that are masked."""

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= positions[row, query])

    rows, length = positions.shape
    return create_block_mask(is_visible, rows, None, length, length, device=positions.device)


def _dense_mask(positions: Tensor) -> Tensor:
    places = torch.arange(positions.shape[1], device=positions.device)
    distances = places[:, None] - places  # (T, T)
    return ((distances >= 0) & (distances <= positions[:, :, None]))[:, None]  # (B, 1, T, T)


def _shift(x: Tensor, tokens: int, positions: Tensor | None) -> Tensor:
    """Keeps the first half of the channels of x (B, T, C), and shares the rest out among the `tokens` before."""
    half = x.shape[-1] // 2
    own, *rest = x.split([half, *(len(range(first, half, tokens)) for first in range(tokens))], -1)
    return torch.cat([own, *(_delay(part, distance, positions) for distance, part in enumerate(rest, 1))], -1)


def _delay(x: Tensor, distance: int, positions: Tensor | None) -> Tensor:
    """Moves x (B, T, ...) later in time, with zeros at the start of each document."""
    distance = min(distance, x.shape[1])
    delayed = F.pad(x, (0, 0) * (x.ndim - 2) + (distance, -distance))
    return delayed if positions is None else delayed * (positions >= distance).view(*x.shape[:2], *[1] * (x.ndim - 2))


def _squared_relu(x: Tensor) -> Tensor:
    """From So et al., arXiv 2109.08668."""
    return x.relu().square()


def _bilinear(x: Tensor) -> Tensor:
    """One half of the channels times the other, from Shazeer, arXiv 2002.05202."""
    return torch.mul(*x.chunk(2, -1))


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu2": _squared_relu, "bilinear": _bilinear}


class _Attention(nn.Module):
    def __init__(self, n_embd: int, n_head: int, n_kv_head: int) -> None:
        super().__init__()
        self.heads = n_head, n_kv_head, n_kv_head
        self.qkv = nn.Linear(n_embd, sum(self.heads) * (n_embd // n_head), bias=False)
        self.out = nn.Linear(n_embd, n_embd, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, shared: _Pass) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)  # each (B, T, H, D)
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, shared.turns), _rotate(k, shared.turns), v))  # (B, H, T, D)
        return self.out(_attend(q, k, v, shared.scale, shared.visible).transpose(1, 2).flatten(2))  # (B, T, C)


class _Block(nn.Module):
    def __init__(
        self,
        n_embd: int,
        heads: tuple[int, int],
        mlp_ratio: int,
        dropout: float,
        activation: str,
        token_shift: int,
        attends: bool,
    ) -> None:
        super().__init__()
        self.token_shift = token_shift
        # LayerNorm, because RMSNorm has no fused kernel on the CPU.
        self.attention_norm = nn.LayerNorm(n_embd, bias=False) if attends else nn.Identity()
        self.attention = _Attention(n_embd, *heads) if attends else None
        hidden = (mlp_ratio if attends else mlp_ratio + 2) * n_embd  # with attention's 4 C² weights, if it has none
        factors = 2 if activation == "bilinear" else 1
        if factors == 2:  # no more weights than otherwise, in rows that fill the vector registers
            hidden = hidden // 12 * 8 or 1
        self.mlp_norm = nn.LayerNorm(n_embd, bias=False)
        self.up = nn.Linear(n_embd, factors * hidden, bias=False)
        self.activation = _ACTIVATIONS[activation]
        self.down = nn.Linear(hidden, n_embd, bias=False)
        self.dropout = nn.Dropout(dropout)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, shared: _Pass) -> Tensor:
        if self.attention is not None:
            x = x + self.dropout(self.attention(self.attention_norm(x), shared))
        normed = self.mlp_norm(x)
        if self.token_shift:
            normed = _shift(normed, self.token_shift, shared.positions)
        return x + self.dropout(self.down(self.activation(self.up(normed))))


class GPT(nn.Module):
    """A pre-norm transformer with rotary positions, no biases, and output projections that start at zero.

    `lookback` adds to each token's embedding one for each of that many tokens before it. With `token_shift`, half of
    the channels that enter each MLP come from that many tokens before, much as in RWKV (arXiv 2305.13048).
    With characters or bytes, either spares attention from first having to learn where the neighbours are.
    With `attention_every`, only the last of so many blocks attends, and the others spend those weights on their MLP.
    `tuned_at` has the sizes of a model whose settings are carried to this one. Attention's scores then fall with the
    size of a head and not with its root, and a tied head's logits with the width.
    """

    supports_sharded_init = capturable = True

    def __init__(
        self,
        vocab_size: int,
        n_layer: int = 4,
        n_head: int = 4,
        n_embd: int = 128,
        mlp_ratio: int = 4,
        dropout: float = 0.0,
        tie_embeddings: bool = False,
        lookback: int = 0,
        activation: str = "gelu",
        token_shift: int = 0,
        attention_every: int = 1,
        n_kv_head: int | None = None,
        tuned_at: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check.counts(vocab_size=vocab_size, n_head=n_head, n_embd=n_embd, mlp_ratio=mlp_ratio)
        check.whole("n_layer", n_layer, high=MAX_DEPTH)
        check.whole("lookback", lookback, low=0, high=MAX_DEPTH)
        check.whole("token_shift", token_shift, low=0, high=n_embd // 2)
        check.whole("attention_every", attention_every, high=n_layer)
        check.choice("activation", activation, _ACTIVATIONS)
        if n_embd % (2 * n_head):
            raise UsageError(f"model.n_embd={n_embd} must be a multiple of 2 × model.n_head={n_head}.")
        heads = n_head, n_head if n_kv_head is None else check.whole("n_kv_head", n_kv_head)
        if n_head % heads[1]:
            raise UsageError(f"model.n_kv_head={n_kv_head} must divide model.n_head={n_head}.")
        self.head_size = n_embd // n_head
        self.embedding = nn.Embedding(vocab_size, n_embd)
        self.lookback = nn.ModuleList(nn.Embedding(vocab_size, n_embd) for _ in range(lookback))
        self.blocks = nn.ModuleList(
            _Block(n_embd, heads, mlp_ratio, dropout, activation, token_shift, number % attention_every == 0)
            for number in range(1, n_layer + 1)
        )
        self.norm = nn.LayerNorm(n_embd, bias=False)
        self.head = nn.Linear(n_embd, vocab_size, bias=False)
        std = 0.02 if tie_embeddings else 0.3
        nn.init.normal_(self.embedding.weight, std=std)
        for table in self.lookback.parameters():
            nn.init.normal_(table, std=std / 2)
        nn.init.normal_(self.head.weight, std=0.02)
        if tie_embeddings:
            self.head.weight = self.embedding.weight
        base = {"n_embd": n_embd, "n_head": n_head, **(tuned_at or {})}
        if not all(type(base[key]) is int and base[key] > 0 for key in ("n_embd", "n_head")):
            raise UsageError("lr_scaling.base.model.n_embd and n_head must be whole numbers above 0.")
        on_scores = (base["n_embd"] // base["n_head"] / self.head_size) ** 0.5
        self.multipliers = on_scores, base["n_embd"] / n_embd if tie_embeddings else 1.0
        self.register_state_dict_post_hook(_save_multipliers)
        self.register_load_state_dict_pre_hook(_load_multipliers)

    @staticmethod
    def default_base(node: Mapping[str, Any]) -> dict[str, Any]:
        """The sizes at which the default learning rates were tuned, with about as many queries to a key."""
        sizes = {"n_embd": 128, "n_head": 4}
        if type(kv_heads := node.get("n_kv_head")) is int and kv_heads > 0:
            sizes["n_kv_head"] = {1: 4, 2: 2}.get(node.get("n_head", 4) // kv_heads, 1)
        if type(shift := node.get("token_shift")) is int and shift > 64:
            sizes["token_shift"] = 64  # the most at that width
        return sizes

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, documents: Documents | None = None
    ) -> Tensor:
        """Where `position_ids` (B, T) starts again from 0, so does the model. `documents` says where, for one row."""
        return self.head(self.hidden_states(input_ids, position_ids, documents))  # (B, T, V)

    def hidden_states(
        self, input_ids: Tensor, position_ids: Tensor | None = None, documents: Documents | None = None
    ) -> Tensor:
        """Returns what goes into the head, so that the loss of a large vocabulary can apply it in chunks."""
        x = self.embedding(input_ids)  # (B, T, C)
        for distance, table in enumerate(self.lookback, 1):
            x = x + table(_delay(input_ids, distance, position_ids))
        on_scores, on_logits = self.multipliers
        turns = self._turns(x, None if documents is None else position_ids)
        visible = self._visible(position_ids) if documents is None else documents
        shared = _Pass(turns, on_scores * self.head_size**-0.5, position_ids, visible)
        for block in self.blocks:
            x = block(x, shared)
        return self.norm(x) if on_logits == 1 else self.norm(x) * on_logits

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def _visible(self, positions: Tensor | None) -> Visible:
        if positions is None:
            return None
        # FlexAttention is slow unless it is compiled, and has no backward pass on a CPU.
        is_flex = compiling.is_on() and positions.is_cuda and self.head_size in _FLEX_HEAD_SIZES
        return compiling.compiled(_block_mask)(positions) if is_flex else _dense_mask(positions)

    def _turns(self, x: Tensor, positions: Tensor | None) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        speeds = 10_000 ** (-torch.arange(0, self.head_size, 2, device=x.device, dtype=dtype) / self.head_size)
        places = torch.arange(x.shape[1], device=x.device, dtype=dtype) if positions is None else positions[0]
        angles = places[:, None, None] * speeds  # (T, 1, D/2)
        return torch.stack([angles.cos(), angles.sin()], -1)


def _save_multipliers(model: GPT, state: dict[str, Any], prefix: str, _: Any) -> None:
    """They travel with the weights, so that those give the same function in a GPT that was built without them."""
    if model.multipliers != (1, 1):
        state[f"{prefix}multipliers"] = torch.tensor(model.multipliers, dtype=torch.float64, device="cpu")


def _load_multipliers(model: GPT, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}multipliers" in state or f"{prefix}head.weight" in state:
        model.multipliers = tuple(state.pop(f"{prefix}multipliers", torch.ones(2)).tolist())
