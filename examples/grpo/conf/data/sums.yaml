# Sums of two numbers. Those for validation are never trained on
train: {_target_: grpo.sums, below: 20, start: 48, stop: 400}
val: {_target_: grpo.sums, below: 20, start: 0, stop: 48}
