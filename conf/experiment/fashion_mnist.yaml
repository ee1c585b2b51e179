# @package _global_
# A small convolutional network to over 92% on Fashion-MNIST, in minutes on a CPU
defaults:
  - override /optimizer: gmuon
  - override /scheduler: linear
  - override /model: convnet
  - override /data: fashion_mnist

from_scratch: true  # so pretrained weights do not get these learning rates

data:
  crop_padding: 1
task:
  label_smoothing: 0.1
optimizer:
  blr: 0.01
  weight_decay: 0.05
train:
  max_epochs: 6
  effective_batch_size: 128
eval:
  every: 421  # an epoch
  metric: val/accuracy
checkpoint:
  every: 421
log:
  every: 50

per_option:
  optimizer:
    adamw:
      blr: 0.008
      weight_decay: 0.05
