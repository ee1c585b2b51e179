# A small convolutional network with DINO's head
_target_: dino.Network
width: 16
size: 128
prototypes: 512
