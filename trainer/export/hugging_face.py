"""Writes a trained model as a folder that transformers loads."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import safetensors

from trainer.data.hub import at_revision, from_pretrained, lacks_tokenizer
from trainer.errors import UsageError, import_extra
from trainer.export.load import Info, read_run, trained_model
from trainer.models.lora import has_lora, merge_lora, save_adapter


def export_hf(
    source: Path, out: Path, ema: bool, adapter: bool, base: str | None = None, module: str | None = None
) -> str:
    """Writes the folder `out`, whole or not at all, and returns a line that says so."""
    transformers = import_extra("transformers", "hf", "--hf")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists already, and nothing is written over. Give a new folder, or remove that one.")
    path, state = read_run(source, base)
    model: Any = trained_model(path, state, ema, module)
    if hasattr(model, "merge_and_unload") and not adapter:  # a model of peft that the user's own code has built
        model = model.merge_and_unload()
    if not (isinstance(model, transformers.PreTrainedModel) or hasattr(model, "merge_and_unload")):
        raise UsageError(
            f"--hf is for models of transformers, and this run has model={state['config']['choices']['model']}. "
            "Leave --hf out to get the weights as one safetensors file."
        )
    if adapter and not hasattr(model, "peft_config"):
        raise UsageError("--adapter needs a run with model.lora_rank, and this one trained all weights. Leave it out.")
    what = "the adapter" if adapter else "the model with LoRA merged" if has_lora(model) else "the model"
    tokenizer = _tokenizer(info := Info(path, state), model, state["config"]["model"])
    try:
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", suffix=".partial", dir=out.parent) as temporary:
            (folder := Path(temporary, "model")).mkdir()
            if adapter:
                save_adapter(model, folder) if has_lora(model) else model.save_pretrained(folder)
            else:
                _save_model(model, state["config"]["model"], info, folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            for file in filter(Path.is_file, folder.iterdir()):  # safetensors writes for the owner alone
                file.chmod(folder.stat().st_mode & 0o666)
            folder.replace(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot write {out}: {getattr(error, 'strerror', None) or error}.") from None
    what += " (EMA)" if ema else ""
    what += (
        ", without a tokenizer, as neither the data nor the model names one,"
        if tokenizer is None
        else " and its tokenizer"
    )
    return f"Wrote {what} from {path} to {out}"


def _save_model(model: Any, node: dict[str, Any], info: Info, folder: Path) -> None:
    if has_lora(model):
        merge_lora(model)
    elif node.get("pretrained") is True:  # it was built from its config.json alone
        with contextlib.suppress(UsageError):
            model.generation_config = from_pretrained("GenerationConfig", "model.name", _name(model, node))
    names = info.get("class_names") or []
    if len(names) == getattr(model.config, "num_labels", None) and not model.can_generate():
        model.config.id2label, model.config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    generation = model.generation_config
    model.config.get_text_config().use_cache = generation.use_cache = True  # it was off for training
    # Answers were trained to end with the data's end token, which need not be the base model's.
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if learned := [end[0] for end in info.get("answer_ends", []) if len(end) == 1 and end[0] not in ends]:
        generation.eos_token_id = [*learned, *(token for token in ends if token is not None)]
    # transformers loads settings that it refuses to save, such as a temperature without do_sample.
    model.generation_config = type(generation)()
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")


def _name(model: Any, node: dict[str, Any]) -> str:
    return at_revision(model.name_or_path, node.get("revision"))


def _tokenizer(info: Info, model: Any, node: dict[str, Any]) -> Any:
    """The data's tokenizer as one of transformers, or else that of the pretrained model. None if there is neither."""
    import tokenizers
    import transformers

    if "tokenizer" not in info:
        is_text_model = model.main_input_name == "input_ids" and node.get("pretrained") is not False
        if not (is_text_model and model.name_or_path) or lacks_tokenizer(model.name_or_path):
            return None
        return from_pretrained("AutoTokenizer", "model.name", _name(model, node))
    if info["tokenizer"] not in ("bytes", "chars"):
        return info.hugging_face_tokenizer()
    is_bytes = info["tokenizer"] == "bytes"
    symbols = [f"<0x{byte:02X}>" for byte in range(256)] if is_bytes else info["alphabet"]
    vocabulary = {symbol: token for token, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=is_bytes))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
