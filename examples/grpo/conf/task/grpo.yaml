# Rewards for groups of completions
_target_: grpo.Grpo
tokenizer: ${model.name}
group: 8
new_tokens: 4
clip: 0.2
