# @package _global_
# GRPO with LoRA on sums of two numbers
defaults:
  - override /scheduler: constant
  - override /model: hf_causal_lm
  - override /task: grpo
  - override /data: sums

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora_rank: 8}
optimizer: {lr: 3.0e-4}
scheduler: {warmup_steps: 2}
train:
  max_steps: 40
  effective_batch_size: 64
  rollout: {samples: 16, batch_size: 8, updates: 2}  # 16 prompts give 128 completions, which two updates take
eval: {every: 10, metric: val/reward}
log: {every: 2}
