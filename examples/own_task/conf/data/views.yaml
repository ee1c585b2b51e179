# Two views of random vectors
train: {_target_: matching.Views, size: 4000, seed: 1}
val: {_target_: matching.Views, size: 500, seed: 2}
