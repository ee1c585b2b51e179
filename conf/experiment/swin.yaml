# @package _global_
# Swin-T as its authors train it on ImageNet, with all their augmentation: data.path=FOLDER
defaults:
  - override /recipe: swin
  - override /model: swin
  - override /data: image_folder

from_scratch: true  # so pretrained weights do not get these learning rates

data:
  train_transform:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${data.image_size}
      interpolation: 3  # bicubic
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    # rand-m9: two operations, each applied half of the time, at 9/10 of full strength.
    - &operation
      _target_: torchvision.transforms.v2.RandomApply
      p: 0.5
      transforms:
        - _target_: torchvision.transforms.v2.RandAugment
          num_ops: 1
          magnitude: 27  # of 30
          interpolation: 3
          fill: [124, 116, 104]  # the mean colour
    - *operation
  val_transform:
    - _target_: trainer.data.images.transforms.centre_crop
      size: ${data.image_size}
      fraction: 0.875
  erase_probability: 0.25
  mix_images:
    mixup_alpha: 0.8
    cutmix_alpha: 1.0
task:
  label_smoothing: 0.1
train:
  max_epochs: 300
  effective_batch_size: 1024
  batch_size: 128
eval:
  every: 1251  # an epoch of ImageNet
  metric: val/accuracy
checkpoint:
  every: 1251
