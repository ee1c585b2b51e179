# Your own images, in a folder for each class (data.path=FOLDER)
defaults:
  - override /task@_global_.task: classification

_target_: trainer.data.image_folder.image_folder
path: null  # holds the class folders, or train/ and val/ that do
test_path: null  # scored whole when the run has finished
train_folder: null  # in path, if it has another name than train; . for path itself
val_folder: null
image_size: 224
val_fraction: null  # the share held out where there is no val/; null is 0.1
split_seed: 0
check_images: true  # decode every image before training; the result is cached
skip_damaged: false
max_pixels: 80000000
# Applied in order to an RGB PIL image. The result is then normalised by mean and std.
train_transform:
  - _target_: torchvision.transforms.v2.RandomResizedCrop
    size: ${...image_size}
    scale: [0.35, 1.0]
  - _target_: torchvision.transforms.v2.RandomHorizontalFlip
val_transform:
  - _target_: torchvision.transforms.v2.Resize
    size: ${...image_size}
  - _target_: torchvision.transforms.v2.CenterCrop
    size: ${...image_size}
erase_probability: null  # of filling a random box of a training image with noise
mean: [0.485, 0.456, 0.406]  # ImageNet's, which torchvision's pretrained weights expect
std: [0.229, 0.224, 0.225]
