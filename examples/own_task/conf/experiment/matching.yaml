# @package _global_
# The matching task, with the temperature at its own rate
defaults:
  - override /model: mlp
  - override /task: matching
  - override /data: views

model:
  in_features: 16
  out_features: ${task.width}
  width: 64
param_groups:
  rules:
    - {name: temperature, match: task.log_scale, lr: 0.03}
train:
  max_epochs: 2
eval:
  metric: val/accuracy
