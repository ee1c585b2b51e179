# Prompts, each with a chosen and a rejected answer
_target_: dpo.pairs
path: train.jsonl
val_path: val.jsonl
tokenizer: ${model.name}
collate: dpo.collate
