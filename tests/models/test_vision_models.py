"""The vision model options, against torchvision's and timm's own."""

import copy
import pickle
import socket
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from hydra.utils import get_object
from omegaconf import OmegaConf
from torch import nn
from torchvision import models

from trainer.errors import UsageError
from trainer.models.vision import architectures

CONF = ROOT / "conf/model"
IMAGENET = {"num_classes": 1000, "in_channels": 3, "image_size": 224}


def build(option, **keys):
    config = OmegaConf.to_container(OmegaConf.load(CONF / f"{option}.yaml"))
    sizes = {"num_classes": 10, "in_channels": 1, "image_size": 28}
    return get_object(config.pop("_target_"))(**config | sizes | keys)


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("option", ["convnet", "resnet18", "resnet50", "vit", "swin", "timm"])
def test_every_option_trains_all_its_parameters_and_can_be_copied(option):
    if option == "timm":
        pytest.importorskip("timm")
    torch.manual_seed(0)
    model, images = build(option), torch.randn(2, 1, 28, 28)
    F.cross_entropy(model(images), torch.tensor([0, 9])).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    # The optimizers take the last Linear for the head.
    assert [module for module in model.modules() if isinstance(module, nn.Linear)][-1].out_features == 10
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model.eval())))
    assert torch.equal(twin(images), model(images))


@pytest.mark.parametrize("option", ["convnet", "vit", "swin"])
@pytest.mark.parametrize("size", [6, 32, 50, 96])
def test_other_image_sizes(option, size):
    keys = {"convs_per_block": 2} if option == "convnet" else {"variant": "mini"}
    model = build(option, in_channels=3, image_size=size, **keys)
    assert model(torch.zeros(2, 3, size, size)).shape == (2, 10)


def test_convnet_stays_channels_last(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    model = build("convnet", channels=[16, 32, 64])
    assert [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)] == [16, 32, 64]
    assert model.blocks(torch.zeros(2, 1, 28, 28)).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("option", ["convnet", "resnet18", "timm"])
def test_no_model_is_channels_last_on_a_machine_with_an_apple_gpu(monkeypatch, option):
    if option == "timm":
        pytest.importorskip("timm")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with torch.device("meta"):
        model = build(option)
    assert all(p.stride() == torch.empty(p.shape, device="meta").stride() for p in model.parameters())


def test_convnet_averages_what_is_under_each_window():
    features = torch.randn(2, 3, 7, 7)
    pooled = build("convnet", channels=[32, 64]).pool(features)
    assert torch.equal(pooled, F.avg_pool2d(features, 2, ceil_mode=True))


def test_timms_average_pools_avoid_the_fault_of_compiled_gradients(monkeypatch):
    pools = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(3, padding=(0, 1), ceil_mode=True))
    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", lambda *_, **__: pools)
    # With padding, the flag is part of the function.
    assert [pool.count_include_pad for pool in build("timm")] == [False, True]


def test_stems_keep_the_detail_of_small_images():
    resnet, image = build("resnet18"), torch.zeros(2, 1, 28, 28)
    assert resnet.maxpool(resnet.conv1(image)).shape[2:] == (28, 28)
    assert build("vit").conv_proj(image).shape[2:] == (7, 7)
    assert build("swin").features[0](image).shape[1:3] == (14, 14)


@pytest.mark.parametrize(
    ("option", "variant", "theirs"),
    [
        ("resnet50", None, "resnet50"),
        *(("vit", name, f"vit_{name}") for name in ("b_32", "l_16", "l_32")),
        *(("swin", name, f"swin_{name}") for name in ("s", "b")),
        ("vit", "auto", "vit_b_16"),
        ("swin", "auto", "swin_t"),
    ],
)
def test_at_full_size_the_models_are_torchvisions(option, variant, theirs):
    def settings(model):
        return [(getattr(layer, "num_heads", 0), getattr(layer, "p", 0)) for layer in model.modules()]

    with torch.device("meta"):
        ours = build(option, **IMAGENET, **({"variant": variant} if variant else {}))
        expected = models.get_model(theirs)
    assert shapes(ours) == shapes(expected) and settings(ours) == settings(expected)


def test_no_decay_names_are_all_the_tables_that_are_not_layers_weights():
    def tables(model):
        named = model.named_parameters()
        return {name for name, tensor in named if tensor.ndim > 1 and not name.endswith("weight")}

    vit, swin = build("vit"), build("swin")
    assert vit.no_weight_decay() == tables(vit)
    words = swin.no_weight_decay_keywords()
    assert {name for name, _ in swin.named_parameters() if any(word in name for word in words)} == tables(swin)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a model's weights where torchvision keeps a download, with its host a closed loopback port."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    file = tmp_path / "hub/checkpoints/weights-00000000.pth"
    file.parent.mkdir(parents=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/{file.name}"
        monkeypatch.setattr(models.WeightsEnum, "url", url)
        yield lambda model: torch.save(model.state_dict(), file) or file


def test_pretrained_resnet(publish):
    with pytest.raises(UsageError, match=r"offline, fetch http.*save it here as .*hub/checkpoints/weights"):
        build("resnet18", pretrained=True)
    theirs, grey = models.resnet18().eval(), torch.randn(2, 1, 72, 72)
    file = publish(theirs)
    ours = build("resnet18", pretrained=True, num_classes=1000, image_size=72).eval()
    torch.testing.assert_close(ours(grey), theirs(grey.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)
    small = build("resnet18", pretrained=True)
    assert small(torch.zeros(2, 1, 28, 28)).shape == (2, 10)
    assert torch.equal(small.layer4[1].conv2.weight, theirs.layer4[1].conv2.weight)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UsageError, match=f"{file}. Delete it"):
        build("resnet18", pretrained=True)


@pytest.mark.parametrize("option", ["vit", "swin"])
def test_a_pretrained_transformer_sees_a_small_grey_image_as_its_enlargement(publish, monkeypatch, option):
    torch.manual_seed(0)
    if option == "vit":
        monkeypatch.setitem(architectures._VITS, "b_16", (16, {"width": 16, "depth": 2, "heads": 2}))
        theirs, patch, zoom = models.VisionTransformer(224, 16, 2, 2, 16, 64), {"patch_size": 2}, 8
        nn.init.normal_(theirs.heads.head.weight)
    else:
        shape = {"width": 8, "depths": [2, 2], "heads": [1, 2], "window_size": 7}
        monkeypatch.setitem(architectures._SWINS, "t", (0.2, shape))
        theirs, patch, zoom = models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [7, 7]), {}, 2
    publish(theirs.eval())
    grey = torch.randn(2, 1, 28, 28)
    expected = theirs(F.interpolate(grey, scale_factor=zoom).expand(-1, 3, -1, -1))
    ours = build(option, pretrained=True, num_classes=1000, **patch).eval()
    torch.testing.assert_close(ours(grey), expected, atol=1e-4, rtol=1e-4)
    assert build(option, pretrained=True, image_size=32)(torch.zeros(2, 1, 32, 32)).shape == (2, 10)


def test_pretrained_timm():
    timm = pytest.importorskip("timm")
    try:
        theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"cannot reach Hugging Face: {error}")
    ours, grey = (
        build("timm", name="timm/resnet18.a1_in1k", pretrained=True).eval(),
        torch.randn(2, 1, 28, 28),
    )
    expected = theirs.forward_features(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(ours.forward_features(grey), expected, atol=1e-3, rtol=1e-3)
    assert ours(grey).shape == (2, 10)


def test_timm_transformers_get_the_image_size_and_further_keys():
    pytest.importorskip("timm")
    model = build("timm", name="vit_tiny_patch16_224", patch_size=4, depth=1)
    assert model(torch.zeros(2, 1, 28, 28)).shape == (2, 10) and model.pos_embed.shape[1] == 50


def test_timm_offline_or_missing_says_what_to_do(monkeypatch):
    pytest.importorskip("timm")
    from huggingface_hub.errors import LocalEntryNotFoundError

    def offline(*_, **__):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", offline)
    with pytest.raises(UsageError, match=r"model\.name=resnet18\.a1_in1k.*offline"):
        build("timm", pretrained=True)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[timm\]'"):
        build("timm")


@pytest.mark.parametrize(
    ("option", "keys", "message"),
    [
        ("convnet", {"num_classes": None}, "model.num_classes is null"),
        ("convnet", {"channels": 32}, "model.channels=32"),
        ("convnet", {"dropout": 1.5}, "model.dropout=1.5"),
        ("resnet18", {"stem": "smal"}, "Did you mean small"),
        ("resnet18", {"pretrained": "mine.pt"}, "train.init_from"),
        ("vit", {"patch_size": 16}, "model.patch_size=16 do not tile images of 28"),
        ("vit", {"heads": 5}, "multiple of model.heads=5"),
        ("vit", {"heads": 6, "pretrained": True}, "model.heads=6 does not fit"),
        ("swin", {"variant": "mini", "pretrained": True}, "no pretrained weights"),
        ("swin", {"depths": [2, 2]}, "one entry a stage"),
        ("swin", {"heads": [5, 4, 8]}, "must divide"),
        ("timm", {"name": "resnet81"}, "Did you mean resnet"),
        ("timm", {"name": "resnet18.a1_in1"}, "Did you mean resnet18.a1_in1k"),
        ("timm", {"drop_pth": 0.1}, "does not take model.drop_pth"),
    ],
)
def test_a_bad_key_is_named(option, keys, message):
    if option == "timm":
        pytest.importorskip("timm")
    with pytest.raises(UsageError, match=message):
        build(option, **keys)
