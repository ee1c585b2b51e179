# Fashion-MNIST without its bags (class 8), which make a second validation set of a kind never trained on
path: null  # a folder of the original files; null downloads them, once
train:
  _target_: autoencoder.garments
  path: ${data.path}
  split: train
  classes: [0, 1, 2, 3, 4, 5, 6, 7, 9]
val:
  _target_: autoencoder.garments
  path: ${data.path}
  split: val
  classes: ${data.train.classes}
val_sets:
  bags:
    _target_: autoencoder.garments
    path: ${data.path}
    split: val
    classes: [8]
