# CLIP on Fashion-MNIST with made-up captions: 512 pairs an update, in the memory of 128
defaults:
  - override /model: two_towers
  - override /task: clip
  - override /data: fashion_mnist

data:  # plain pixels from 0 to 1
  crop_padding: 0
  mean: [0.0]
  std: [1.0]
optimizer:
  lr: 5.0e-3
train:
  max_epochs: 8
  effective_batch_size: 512
  batch_size: 128
eval:
  every: 210
  metric: val/zero_shot
  mode: max
  at_start: true
log:
  every: 50
hardware:
  precision: fp32
