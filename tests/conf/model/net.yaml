_target_: toys.Net
width: 12
dropout: 0.0
batchnorm: false
tied: false
spare: false
fail_on_rank: null
