train: {_target_: research.Garments, size: 40}
val: {_target_: research.Garments, size: 21, seed: 1}
