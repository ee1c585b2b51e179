_target_: deep.Deep
dropout: 0.0
batchnorm: false
fault: null
