# Prompts with their answers, or conversations: data.path=FILE, FOLDER or GLOB
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.text.chat.chat
path: null
val_path: null
tokenizer: null  # null: a Hugging Face model's own, else bytes
block_size: 1024  # rows of more tokens are left out
val_fraction: 0.1  # of the rows, held out from the end unless there is a val_path
