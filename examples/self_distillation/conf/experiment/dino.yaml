# DINO on Fashion-MNIST: a momentum teacher, three ramps, and a last layer that starts late
defaults:
  - override /model: network
  - override /task: dino
  - override /data: fashion_mnist
  - override /optimizer: gmuon

data:  # plain pixels from 0 to 1; the task makes the views
  crop_padding: 0
  flip: false
  mean: [0.0]
  std: [1.0]
hooks:
  teacher: {_target_: dino.FollowTheStudent}
optimizer:
  lr: 3.0e-3
  weight_decay: 0.04
ramps:
  decay: {key: optimizer.weight_decay, to: 0.4, curve: cosine}
  momentum: {key: task.momentum, to: 1.0, curve: cosine}
  temperature: {key: task.temperature, to: 0.04}
param_groups:
  rules:
    - {name: last_layer, match: last_layer, start_step: 200}
train:
  max_epochs: 10
  effective_batch_size: 256
  clip_grad_norm: 3.0
eval:
  every: 420
  metric: val/knn_accuracy
  mode: max
  at_start: true
log:
  every: 100
hardware:
  precision: fp32
