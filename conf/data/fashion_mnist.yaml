# Fashion-MNIST: 70,000 grey 28 × 28 images of clothes, held in memory
defaults:
  - override /task@_global_.task: classification

_target_: trainer.data.image_sets.fashion_mnist
path: null  # a folder of the original files; null downloads them, once
test_path: null  # other files of this format, whose test split then replaces the official one
crop_padding: 2  # training images shift by up to this many pixels
flip: true
train_transform: null  # extra transforms, one image at a time, such as RandAugment
erase_probability: null  # of filling a random box of a training image with noise
mean: [0.286]
std: [0.353]
val_fraction: 0.1  # of each training class, to validate on. The official test split is the test set
split_seed: 0
