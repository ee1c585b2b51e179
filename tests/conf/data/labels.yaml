train: {_target_: research.Labels, size: 40}
val: {_target_: research.Labels, size: 21, seed: 1}
