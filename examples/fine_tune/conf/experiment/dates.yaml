# @package _global_
# LoRA on a pretrained model, with the loss on the answers of dates.jsonl
defaults:
  - override /model: hf_causal_lm
  - override /data: chat

model:
  name: distilbert/distilgpt2
  lora_rank: 4
data:
  path: dates.jsonl
optimizer:
  lr: 3.0e-3
train:
  max_epochs: 4
  effective_batch_size: 8
eval:
  every: 27
