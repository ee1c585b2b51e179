# @package _global_
defaults:
  - toy
  - override /optimizer: gmuon

optimizer: {lr: 0.02, betas: [0.8, 0.9]}
scheduler: {warmup_steps: 3}
train: {max_epochs: 2}
per_option:
  optimizer:
    adamw: {lr: 0.003}
