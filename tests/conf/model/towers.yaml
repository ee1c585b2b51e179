_target_: research.Towers
dropout: 0.0
batchnorm: false
