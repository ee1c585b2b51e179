# torchvision's ResNet-50, with a stem that suits the image size
_target_: trainer.models.vision.resnet
depth: 50
pretrained: false
stem: auto  # small (3 × 3, no pooling) up to 64 pixels, else imagenet
num_classes: null  # these three follow from the data
in_channels: null
image_size: null
