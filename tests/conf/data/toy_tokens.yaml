train: {_target_: toys.Tokens, size: 40, seed: 0, noisy: false, blank: []}
val: {_target_: toys.Tokens, size: 21, seed: 1}
