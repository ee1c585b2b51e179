_target_: research.mlp
inputs: 5
outputs: 5
