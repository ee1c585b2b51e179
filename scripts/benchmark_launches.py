"""Launches and waits of the host for each update between log points, beside a bare loop's. It needs a CUDA GPU.

A launch is an operation on the GPU's tensors that torch dispatches, other than a view or an allocation, or
the replay of a CUDA graph. A wait is what torch's debug mode calls a synchronisation. Both loops run in bf16 with fused
AdamW and clipping. Each figure is the difference between a longer and a shorter run, over the updates between them.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from _bench import fit_quietly, report
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from trainer.models import vision
from trainer.models.gpt import GPT
from trainer.torch_internals import DispatchMode

BATCH, SHORTER, LONGER = 4, 5, 7  # a CUDA graph is captured in the fourth update
Case = tuple[nn.Module, TensorDataset, str]  # with its task


def text(vocabulary: int, length: int, prompt: int) -> TensorDataset:
    inputs, targets = torch.randint(vocabulary, (2, BATCH * LONGER, length))
    targets[:, :prompt] = -100
    return TensorDataset(inputs, targets)


def gpt(layers: int, vocabulary: int) -> Case:
    return GPT(vocabulary, layers, n_head=2, n_embd=32), text(vocabulary, 32, 0), "language_model"


def resnet() -> Case:
    images = TensorDataset(torch.randn(BATCH * LONGER, 3, 32, 32), torch.randint(10, (BATCH * LONGER,)))
    return vision.resnet(18, 10, 3, 32), images, "classification"


def llama_with_lora() -> Case:
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32_000, use_cache=False, **sizes))
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    return peft.inject_adapter_in_model(lora, model), text(32_000, 32, 20), "language_model"


CASES: dict[str, Callable[[], Case]] = {
    "the default GPT": partial(gpt, 4, 256),
    "a GPT of 12 layers and 50,304 tokens": partial(gpt, 12, 50_304),
    "a GPT of 48 layers": partial(gpt, 48, 256),
    "ResNet-18": resnet,
    "a Llama of 8 layers with LoRA": llama_with_lora,
}


class Launches(DispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        parts = [part for value in (result, *args) for part in (value if isinstance(value, list | tuple) else [value])]
        is_free = operation.is_view or any(word in operation.name() for word in ("empty", "_unsafe_view"))
        self.count += not is_free and any(isinstance(part, Tensor) and part.is_cuda for part in parts)
        return result


def bare(model: nn.Module, data: TensorDataset, task: str, steps: int) -> None:
    trained = [p for p in model.cuda().train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    for step in range(steps):
        batch = data[step * BATCH : (step + 1) * BATCH]
        inputs, targets = (part.pin_memory().to("cuda", non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16):
            outputs = model(inputs)
            loss = F.cross_entropy(getattr(outputs, "logits", outputs).flatten(0, -2), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def ours(model: nn.Module, data: TensorDataset, task: str, steps: int, extra: tuple[str, ...] = ()) -> None:
    overrides = [f"task={task}", f"train.max_steps={steps}", f"train.effective_batch_size={BATCH}", "optimizer.lr=1e-3"]
    overrides += ["hardware=gpu", "hardware.precision=bf16", "log.every=null", "log.sample_tokens=0"]
    fit_quietly([*overrides, *extra], model=model, train_data=data)


def count(loop: Callable[..., None], case: Case, steps: int) -> Tensor:
    model, launches = copy.deepcopy(case[0]), Launches()

    class CountedGraph(torch.cuda.CUDAGraph):
        def replay(self) -> None:
            launches.count += 1
            super().replay()

    with warnings.catch_warnings(record=True) as caught, launches, patch("torch.cuda.CUDAGraph", CountedGraph):
        warnings.simplefilter("always")
        loop(model, *case[1:], steps)
    return torch.tensor([launches.count, sum("synchroniz" in str(warning.message) for warning in caught)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda"], default="cuda")
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU.")
    torch.cuda.set_sync_debug_mode("warn")
    for name, make in CASES.items():
        case, counts = make(), {}
        loops = {"bare": bare, "ours": ours, "ours, no graph": partial(ours, extra=("hardware.cuda_graph=false",))}
        loops |= {"ours, gmuon": partial(ours, extra=("optimizer=gmuon",))} if name == "the default GPT" else {}
        for label, loop in loops.items():
            count(loop, case, 1)  # which starts CUDA's libraries
            counts[label] = ((count(loop, case, LONGER) - count(loop, case, SHORTER)) / (LONGER - SHORTER)).tolist()
        for index, unit in enumerate(("launches", "waits")):
            report(f"{name}, {unit} per update", unit, {label: [both[index]] for label, both in counts.items()}, "bare")


if __name__ == "__main__":
    main()
