# torchvision's Swin Transformer, with patches that suit the image size
_target_: trainer.models.vision.swin
variant: auto  # mini, t, s, b; auto is mini from scratch up to 64 pixels, else t
pretrained: false
patch_size: null  # null: 2 up to 64 pixels, else 4
width: null  # null: the variant's, here and for the next four
depths: null
heads: null
window_size: null
stochastic_depth: null
dropout: 0.0
num_classes: null  # these three follow from the data
in_channels: null
image_size: null
