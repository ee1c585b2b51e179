"""`model=timm`: any of timm's classifiers, by name."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainer.errors import UsageError, suggest
from trainer.models._checks import check_image_model
from trainer.models._pretrained import may_be_pretrained
from trainer.parallel.workarounds import image_memory_format, mend_average_pools


def _inputs(node: Mapping[str, Any]) -> Mapping[str, Any]:
    timm, name = _timm(), str(node.get("name"))
    kind, _, location = _source(name, pretrained=True).rpartition(":")
    try:
        if kind == "local-dir":
            stored = json.loads(Path(location, "config.json").read_text())
            settings = stored.get("pretrained_cfg", stored)
        else:
            settings = (
                timm.models.load_model_config_from_hf(location)[0]
                if kind
                else timm.get_pretrained_cfg(location).to_dict()
            )
    except OSError as error:
        raise _cannot_fetch(name, error) from None
    return settings


@may_be_pretrained(inputs=_inputs)
def timm_model(
    name: str, num_classes: int, in_channels: int, image_size: int, pretrained: bool = False, **options: Any
) -> nn.Module:
    """`options` go to `timm.create_model`."""
    timm = _timm()
    check_image_model(num_classes, in_channels, image_size, pretrained)
    source = _source(str(name), pretrained)
    arguments = {"pretrained": pretrained, "num_classes": num_classes, "in_chans": in_channels, **options}
    try:
        try:
            model = timm.create_model(source, **{"img_size": image_size, **arguments})
        except TypeError as error:
            # Only models with position embeddings take a size, and timm cannot say which those are.
            if "img_size" not in str(error):
                raise
            model = timm.create_model(source, **arguments)
    except TypeError as error:
        if unknown := [key for key in options if f"'{key}'" in str(error)]:
            raise UsageError(f"timm's {name} does not take model.{unknown[0]}. Leave it out.") from None
        raise
    except OSError as error:
        raise _cannot_fetch(name, error) from None
    mend_average_pools(model)
    return model.to(memory_format=image_memory_format())


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        if error.name != "timm":
            raise
        raise UsageError("model=timm needs the timm package: pip install '.[timm]'.") from None
    return timm


def _cannot_fetch(name: str, error: OSError) -> UsageError:
    reason = str(error).strip().partition("\n")[0]
    return UsageError(
        f"Cannot fetch model.name={name} ({reason}). Check the name. "
        "If this machine is offline, run once on another and copy its Hugging Face cache (HF_HOME) "
        "here, or set model.name=local-dir:FOLDER to a copy of the model's repository."
    )


def _source(name: str, pretrained: bool) -> str:
    """The name as `timm.create_model` takes it. timm's own models are built without asking the Hub."""
    import timm

    name = name.removeprefix("timm/")
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return name
    if "/" in name:
        return f"hf-hub:{name}"
    with_weights = timm.list_pretrained()
    if not timm.is_model(name) or ("." in name and name not in with_weights):
        nearest = suggest(name, with_weights if "." in name else timm.list_models())
        raise UsageError(f"model.name={name} is not one of timm's models; see timm.list_models().{nearest}")
    if pretrained and not any(name in (known, known.partition(".")[0]) for known in with_weights):
        raise UsageError(f"timm has no weights for model.name={name}. Set model.pretrained=false.")
    return name
