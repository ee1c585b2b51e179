# Direct preference optimization
_target_: dpo.dpo
beta: 0.1
sft_weight: 1.0
