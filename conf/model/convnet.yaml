# A small, fast convolutional network with BatchNorm
_target_: trainer.models.convnet.ConvNet
channels: [32, 64, 128]  # one block each; a block halves the image
convs_per_block: 1
dropout: 0.0  # before the head
num_classes: null  # these three follow from the data
in_channels: null
image_size: null
