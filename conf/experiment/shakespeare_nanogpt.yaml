# @package _global_
# Tiny Shakespeare to a loss of 1.88 with a model of nanoGPT's size (data.path=FILE)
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
  n_layer: 4
  n_head: 2
  n_embd: 128
  lookback: 1
  token_shift: 2
  attention_every: 2
  activation: bilinear
optimizer:
  blr: 0.224
  momentum: 0.64
  betas: [0.6, 0.9]
param_groups:
  rules:
    - {name: head, match: "head.*", lr_scale: 0.6}
scheduler:
  stage_ratio: [0.04, 0.26, 0.7]
  final_lr_ratio: 0.08
train:
  max_steps: 74
  effective_batch_size: 20
  clip_grad_norm: null
eval:
  every: null
  batch_size: 32
log:
  sample_tokens: 0

per_option:
  optimizer:
    adamw:
      blr: 0.064
      betas: [0.8, 0.99]
