"""The shipped models' gradients are the same compiled as they are eager.

Inductor takes about half a minute a model, so only convnet gets it unless TRAINER_TEST_INDUCTOR=1 is set.
The others are traced and decomposed as for Inductor, but no code is generated.
"""

import os

import pytest
import torch
import torch.nn.functional as F

from trainer.models.convnet import ConvNet
from trainer.models.gpt import GPT
from trainer.models.mlp import MLP
from trainer.models.vision import resnet, swin, vit


def shallow_resnet():
    """Its stem, a block of each kind, and its head."""
    model = resnet(18, 3, 1, 8)
    model.layer1, model.layer2 = model.layer1[:1], model.layer2[:1]
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 3)
    return model


# How to build each, and the side of its images. At 28 pixels convnet's last pooling windows hang over the edge.
MODELS = {
    "convnet": (lambda: ConvNet(3, 1, 28, channels=[32, 64]), 28),
    "mlp": (lambda: MLP(16, 3, width=8, depth=1), 4),
    "gpt": (lambda: GPT(3, n_layer=1, n_head=2, n_embd=8, lookback=1), None),
    "resnet": (shallow_resnet, 8),
    "vit": (lambda: vit(3, 1, 8, patch_size=4, width=8, depth=1, heads=2), 8),
    "swin": (lambda: swin(3, 1, 8, width=8, depths=[2], heads=[2], window_size=2, stochastic_depth=0), 8),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_compiled_gradients_equal_eager_ones(name):
    torch.manual_seed(0)
    build, side = MODELS[name]
    model = build()
    for p in model.parameters():
        if not p.any():  # a layer that starts at zero would hide the gradients before it
            torch.nn.init.normal_(p, std=0.1)
    inputs = torch.randn(2, 1, side, side) if side else torch.randint(3, (2, 5))

    def gradients(forward):
        logits = forward(inputs).flatten(0, -2)
        return torch.autograd.grad(F.cross_entropy(logits, torch.arange(len(logits)) % 3), list(model.parameters()))

    generates_code = name == "convnet" or os.environ.get("TRAINER_TEST_INDUCTOR")
    backend = "inductor" if generates_code else "aot_eager_decomp_partition"
    eager, compiled = gradients(model), gradients(torch.compile(model, backend=backend, fullgraph=True))
    scale = max(gradient.abs().max() for gradient in eager)
    torch.testing.assert_close(compiled, eager, atol=1e-4 * scale.item(), rtol=0)
