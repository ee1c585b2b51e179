# A small network for the spirals
_target_: spirals.SpiralNet
width: 64
num_classes: null  # null: from the data
