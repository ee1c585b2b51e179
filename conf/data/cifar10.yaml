# CIFAR-10: 60,000 colour 32 × 32 images in ten classes, held in memory
defaults:
  - override /task@_global_.task: classification

_target_: trainer.data.image_sets.cifar10
path: null  # the original archive or a folder of its files; null downloads it, once
test_path: null  # other files of this format, whose test split then replaces the official one
crop_padding: 4  # training images shift by up to this many pixels
flip: true
train_transform: null  # extra transforms, one image at a time, such as RandAugment
erase_probability: null  # of filling a random box of a training image with noise
mean: [0.4914, 0.4822, 0.4465]
std: [0.247, 0.2435, 0.2616]
val_fraction: 0.1  # of each training class, to validate on. The official test split is the test set
split_seed: 0
