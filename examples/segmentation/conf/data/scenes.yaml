# Heaps of three Fashion-MNIST garments, with masks of the shoes
path: null  # a folder of the original files; null downloads them, once
train: {_target_: shoes.scenes, path: '${data.path}', split: train, size: 3000}
val: {_target_: shoes.scenes, path: '${data.path}', split: val, size: 300}
test: {_target_: shoes.scenes, path: '${data.path}', split: test, size: 1000}
