"""Group relative policy optimisation (Shao et al., 2024): a language model learns to answer sums. In this folder:

trainer-train --config-dir conf experiment=sums
"""

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer


def sums(below: int, start: int, stop: int) -> list[dict[str, str]]:
    """A part of all sums of two numbers, in a fixed shuffled order."""
    pairs = [(a, b) for a in range(below) for b in range(below)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": f"{a} plus {b} is", "answer": str(a + b)} for a, b in pairs[start:stop]]


def reward(completion: str, answer: str) -> float:
    return float(completion.strip(" .") == answer)


class Grpo:
    """The loss is TRL's default one: clipped ratios, summed over the completions' tokens, with no KL term."""

    def __init__(self, tokenizer: str, group: int, new_tokens: int, clip: float) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer, padding_side="left")
        self.group, self.new_tokens, self.clip = group, new_tokens, clip
        self.ends = [self.tokenizer.eos_token_id, *self.tokenizer.encode(".", add_special_tokens=False)]

    def rollout(self, model: nn.Module, batch: dict[str, list[str]], context: Any) -> tuple[list[dict], dict]:
        """Draws a group of completions for each prompt, and compares their rewards."""
        prompts = self.tokenizer(batch["prompt"], padding=True, return_tensors="pt").to(model.device)
        drawn = model.generate(
            **prompts,
            **{"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
            num_return_sequences=self.group,
            max_new_tokens=self.new_tokens,
            eos_token_id=self.ends,
            pad_token_id=self.tokenizer.pad_token_id,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        new = drawn.sequences[:, prompts.input_ids.shape[1] :]  # (prompts × group, T)
        scores = log_probabilities(torch.stack(drawn.logits, 1), new).cpu()  # likewise
        is_end = torch.isin(new, new.new_tensor(self.ends))
        lengths = (is_end.cumsum(1) == is_end).sum(1).tolist()  # with the first end token
        completions = [row[:length] for row, length in zip(new.cpu(), lengths, strict=True)]
        texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, batch["answer"][row // self.group]) for row, text in enumerate(texts)])
        groups = rewards.view(-1, self.group)  # (prompts, group)
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
        samples = []
        for row, completion in enumerate(completions):
            prompt = prompts.input_ids[row // self.group][prompts.attention_mask[row // self.group].bool()].cpu()
            before = (len(prompt) - 1, 0)  # the last token of the prompt predicts the first new one
            samples.append(
                {
                    "tokens": torch.cat([prompt, completion]),
                    "is_new": F.pad(torch.ones(len(completion)), before),
                    "old_scores": F.pad(scores[row, : len(completion)], before),
                    "advantage": advantages[row, None],
                }
            )
        return samples, {"reward": (rewards.sum(), len(rewards)), "length": (sum(lengths), len(lengths))}

    def collate(self, samples: list[dict]) -> dict[str, Tensor]:
        """Pads on the right, which a causal model needs no mask for."""
        return {name: pad_sequence([sample[name] for sample in samples], batch_first=True) for name in samples[0]}

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, dict]:
        tokens, is_new, advantage = batch["tokens"], batch["is_new"], batch["advantage"]  # (B, T + 1), (B, T), (B, 1)
        scores = log_probabilities(model(tokens[:, :-1]).logits, tokens[:, 1:])  # (B, T)
        ratio = ((scores - batch["old_scores"]) * is_new).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        gain = torch.minimum(ratio * advantage, clipped * advantage) * is_new
        return -gain.sum(), is_new.sum(), {"clipped": (ratio != clipped).sum()}


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
