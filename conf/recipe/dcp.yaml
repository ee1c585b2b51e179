# @package _global_
# DCP: SGD with momentum, cosine annealing, the task's parameters at their own rate
defaults:
  - override /optimizer: sgd
  - override /scheduler: cosine_annealing

from_scratch: true  # so pretrained weights do not get these learning rates

optimizer:
  lr: 1.0e-2
  momentum: 0.9
  weight_decay: 1.0e-4
param_groups:
  no_decay: false
  rules:
    - {name: task, match: "task.*", lr: 1.0e-3, optional: true}
train:
  clip_grad_norm: 1.0
