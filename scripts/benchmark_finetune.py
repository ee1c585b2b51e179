"""The same LoRA job here and with TRL's SFTTrainer: answer tokens per second, peak memory and validation loss.

    python scripts/benchmark_finetune.py --rounds 3
    python scripts/benchmark_finetune.py --only trl:1 trl:2:batch_rebalance trl:4:padding_free trl:8 ours:1 ours:8

The job is one epoch of writing docstrings for functions of Python's standard library: rank 8 on every linear layer,
AdamW at a constant rate, clipping, the model's own dropout. A contender is `ours:MICRO_BATCH` or
`trl:MICRO_BATCH[:SETTING...]`. A setting is a sampling strategy of transformers, `padding_free`, or `fused_gelu`, which
puts torch's kernel in place of GPT-2's formula. TRL runs without gradient checkpointing, which it has on by default.
Start-up, tokenising, evaluation and saving are not timed. Round r has seed r.
"""

import argparse
import ast
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

from _bench import TRAIN, in_turn, report, training_lines

RANK, RATE, LONGEST, VAL_ROWS = 8, 1e-3, 256, 32
CONTENDERS = ["trl:2:group_by_length", "ours:2"]  # on two cores, no other setting of TRL's was faster


def write_rows(folder: Path, options: argparse.Namespace) -> None:
    import transformers

    rows, tokenizer = [], transformers.AutoTokenizer.from_pretrained(options.model)
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)) and node.body[1:]:
                del node.body[0]
                code = " ".join(ast.unparse(node).split())
                rows.append({"prompt": f"{code}\nDocstring:", "completion": f" {' '.join(docstring.split())}"})
    random.Random(0).shuffle(rows)
    rows = [row for row in rows if len(tokenizer("".join(row.values()), verbose=False)["input_ids"]) < LONGEST - 2]
    train = rows[VAL_ROWS:][: options.batch * options.updates]
    for name, part in (("val", rows[:VAL_ROWS]), ("train", train)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    print(json.dumps([sum(len(tokenizer(row[key])["input_ids"]) for row in train) for key in ("prompt", "completion")]))


def train_with_trl(folder: Path, options: argparse.Namespace) -> None:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets
    import peft
    import torch
    import transformers
    import trl

    _, micro, *settings = options.only[0].split(":")
    train, val = (
        list(map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())) for name in ("train", "val")
    )
    strategies = [setting for setting in settings if setting not in ("padding_free", "fused_gelu")]
    config = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro),
        gradient_accumulation_steps=options.batch // int(micro),
        train_sampling_strategy=strategies[0] if strategies else "random",
        padding_free="padding_free" in settings,
        max_length=None,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=options.seed,
    )
    gelu = {"activation_function": "gelu_pytorch_tanh"} if "fused_gelu" in settings else {}
    transformers.set_seed(options.seed)
    job = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False, **gelu),
        config,
        train_dataset=datasets.Dataset.from_list(train),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
    )
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    job.add_callback(Clock())
    job.train()
    model, tokenizer, total, count = job.model.eval(), job.processing_class, 0.0, 0
    for row in val:  # by token, as ours is
        prompt, answer = (
            tokenizer(row["prompt"])["input_ids"],
            tokenizer.encode(row["completion"], add_special_tokens=False),
        )
        ids = torch.tensor([[*prompt, *answer, tokenizer.eos_token_id]], device=model.device)
        with torch.no_grad():
            logits = model(input_ids=ids[:, :-1], logits_to_keep=len(answer) + 1).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="sum"))
        count += len(logits)
    print(json.dumps([times[-1] - times[0], total / count]))


def run(command: list[str]) -> tuple[str, float]:
    """Returns its last line of output and its peak memory in MB. A child inherits this process's small peak."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=errors).pid, 0)
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return output.read().splitlines()[-1], usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str, seed: int, folder: Path, options: argparse.Namespace) -> tuple[float, float, float]:
    """Returns the seconds of training, the validation loss and the peak memory."""
    if name.startswith("trl"):
        line, peak = run([sys.executable, *sys.argv, f"--trl={folder}", f"--seed={seed}", "--only", name])
        return *json.loads(line), peak
    out = Path(tempfile.mkdtemp(dir=folder), "run")
    words = ["model=hf_causal_lm", f"model.name={options.model}", f"model.lora_rank={RANK}", "data=chat"]
    words += [f"data.path={folder}/train.jsonl", f"data.val_path={folder}/val.jsonl", f"data.block_size={LONGEST}"]
    words += [f"optimizer.lr={RATE}", "optimizer.weight_decay=0", "optimizer.betas=[0.9,0.999]", "scheduler=noop"]
    words += [f"train.effective_batch_size={options.batch}", f"train.batch_size={name.split(':')[1]}"]
    words += ["train.max_epochs=1", "log.sample_tokens=0", "wandb.mode=disabled", "hardware=cpu"]
    words += ["hardware.precision=fp32"]
    _, peak = run([*TRAIN, *words, f"seed={seed}", f"hydra.run.dir={out}"])
    return training_lines(out)[-1]["train_seconds"], json.loads((out / "summary.json").read_text())["val/loss"], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=CONTENDERS, metavar="CONTENDER", help="the first is the baseline")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", type=int, default=8, help="rows in an update")
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    for stage in ("--write", "--trl"):
        parser.add_argument(stage, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_rows(options.write, options)
    if options.trl:
        return train_with_trl(options.trl, options)

    losses, peaks = ({name: [] for name in options.only} for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        prompts, answers = json.loads(run([sys.executable, *sys.argv, f"--write={folder}"])[0])
        answers += options.batch * options.updates  # the end tokens

        def speed(name: str) -> float:
            seconds, loss, peak = measure(name, options.seed + len(losses[name]), Path(folder), options)
            losses[name].append(loss)
            peaks[name].append(peak)
            print(f"{name}: {answers / seconds:.1f} tokens/s, loss {loss:.4f}, {peak:,.0f} MB", flush=True)
            return answers / seconds

        speeds = in_turn({name: partial(speed, name) for name in options.only}, options.rounds)
    title = f"LoRA on {options.model}, {prompts:,} prompt and {answers:,} answer tokens"
    report(f"{title}: answer tokens per second", "tokens/s", speeds, options.only[0])
    report(f"{title}: peak memory of the host", "MB", peaks, options.only[0])
    report(f"{title}: validation loss", "loss", losses, options.only[0])


if __name__ == "__main__":
    main()
