"""The GPT's options, against plain forms of them."""

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import ROOT, fit

from trainer.errors import UsageError
from trainer.models.gpt import GPT


def awake(**options):
    """A model whose projections do not start at zero, so that every layer matters."""
    torch.manual_seed(0)
    model = GPT(11, n_layer=2, n_head=2, n_embd=16, **options)
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.3)
    return model


def plain_logits(model, tokens, shift, activation):
    """One sequence, a position at a time."""

    def turned(rows):  # (T, H, D)
        angles = torch.arange(len(rows))[:, None, None] * 1e4 ** (-torch.arange(0.0, 8, 2) / 8)
        x, y = rows[..., ::2], rows[..., 1::2]
        return torch.cat([x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()], -1)

    x = model.embedding(tokens) + model.lookback[0](torch.tensor([0, *tokens[:-1]]))
    distances = [0] * 8 + {1: [1] * 8, 3: [1, 1, 1, 2, 2, 2, 3, 3]}[shift]
    for block in model.blocks:
        if block.attention is not None:
            q, k, v = block.attention.qkv(block.attention_norm(x)).view(-1, 3, 2, 8).unbind(1)
            q, k = turned(q), turned(k)
            weights = [((k[: t + 1] * q[t]).sum(-1, keepdim=True) / 8**0.5).softmax(0) for t in range(len(x))]
            x = x + block.attention.out(torch.stack([(w * v[: len(w)]).sum(0).flatten() for w in weights]))
        padded = F.pad(block.mlp_norm(x), (0, 0, 3, 0))
        shifted = torch.stack([padded[3 + t - torch.tensor(distances), range(16)] for t in range(len(x))])
        up, width = block.up(shifted), block.down.in_features
        x = x + block.down(up.clamp(min=0) ** 2 if activation == "relu2" else up[:, :width] * up[:, width:])
    return model.head(model.norm(x))


@pytest.mark.parametrize(("shift", "length", "every"), [(1, 7, 1), (3, 7, 2), (3, 2, 1), (3, 1, 1)])
@pytest.mark.parametrize("activation", ["relu2", "bilinear"])
def test_the_options_give_the_plain_logits_and_gradients(shift, length, every, activation):
    model = awake(lookback=1, token_shift=shift, activation=activation, attention_every=every)
    tokens = torch.randint(11, (3, length))
    found, expected = model(tokens), torch.stack([plain_logits(model, row, shift, activation) for row in tokens])
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    gradients = [torch.autograd.grad(logits, list(model.parameters()), weights) for logits in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_blocks_without_attention_have_as_many_weights_in_their_matrices():
    blocks = GPT(11, n_layer=6, attention_every=3).blocks
    assert [block.attention is not None for block in blocks] == [False, False, True] * 2
    assert {sum(p.numel() for p in block.parameters() if p.ndim == 2) for block in blocks} == {12 * 128**2}


def test_attention_in_bf16_stays_causal_and_close_to_fp32():
    model, tokens = awake(), torch.randint(11, (3, 9))
    with torch.autocast("cpu", torch.bfloat16):
        logits, beginning = model(tokens), model(tokens[:, :4])
    torch.testing.assert_close(beginning, logits[:, :4])
    torch.testing.assert_close(logits.float(), model(tokens), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    "bad", [{"activation": "relu"}, {"token_shift": -1}, {"token_shift": 9}, {"attention_every": 3}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(UsageError, match=f"model.{next(iter(bad))}="):
        awake(**bad)


def test_the_recipe_has_nanogpts_size():
    recipe = yaml.safe_load((ROOT / "conf/experiment/shakespeare_nanogpt.yaml").read_text())["model"]
    assert (recipe["n_layer"], recipe["n_embd"]) == (4, 128)
    assert 750_000 <= sum(p.numel() for p in GPT(65, **recipe).parameters()) <= 850_000


@pytest.mark.parametrize("model", [["model=gpt", "model.n_layer=100000000"], ["model=mlp", "model.depth=100000000"]])
def test_an_absurd_depth_is_refused(model):
    with pytest.raises(UsageError, match="to 4096"):
        fit("run", *model, "dry_run=true")
