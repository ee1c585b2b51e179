# Canvases with garments from Fashion-MNIST
path: null  # a folder with its files; null downloads them
train: {_target_: detect.Scenes, path: '${data.path}', split: train, size: 20000}
val: {_target_: detect.Scenes, path: '${data.path}', split: val, size: 200}
collate: detect.collate
