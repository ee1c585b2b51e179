# A small U-Net with one output channel
_target_: shoes.UNet
width: 16
