# A small convolutional network and a bag of words
_target_: clip.TwoTowers
width: 16
size: 64
dropout: 0.1
