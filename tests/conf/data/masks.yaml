train: {_target_: research.Masks, size: 40}
val: {_target_: research.Masks, size: 21, seed: 1}
