# @package _global_
# Characters of Tiny Shakespeare to a loss of 1.88 in seconds (data.path=FILE)
defaults:
  - override /optimizer: gmuon
  - override /scheduler: wsd
  - override /model: gpt
  - override /data: text

from_scratch: true  # so pretrained weights do not get these learning rates

data:
  tokenizer: chars
  block_size: 64
model:
  n_layer: 1
  n_head: 3
  n_embd: 96
  lookback: 3
optimizer:
  blr: 0.24
  momentum: 0.85
scheduler:
  stage_ratio: [0.025, 0.275, 0.7]
train:
  max_steps: 240
  effective_batch_size: 16
eval:
  every: null
  batch_size: 64

per_option:
  optimizer:
    adamw:
      blr: 0.16
      betas: [0.8, 0.99]
