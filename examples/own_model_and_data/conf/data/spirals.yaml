# Three spiral arms
train: {_target_: spirals.Spirals, size: 3000, seed: 0}
val: {_target_: spirals.Spirals, size: 600, seed: 1}
