# torchvision's Vision Transformer, with patches that suit the image size
_target_: trainer.models.vision.vit
variant: auto  # mini, b_16, b_32, l_16, l_32; auto is mini from scratch up to 64 pixels, else b_16
pretrained: false
patch_size: null  # null: by the variant and the image size
width: null  # null: the variant's, here and for the next two
depth: null
heads: null
dropout: 0.0
num_classes: null  # these three follow from the data
in_channels: null
image_size: null
