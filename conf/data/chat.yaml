# Prompts with their answers, or conversations: data.path=FILE, FOLDER or GLOB
defaults:
  - override /task@_global_.task: language_model

_target_: trainer.data.text.chat.chat
path: null
val_path: null
test_path: null  # scored whole when the run has finished
all_files: false  # true also trains on files with names such as valid or test
tokenizer: null  # null: a Hugging Face model's own, else bytes
chat_template: null  # a Jinja file, or a tokenizer that has a template; null: the tokenizer's own
block_size: 1024  # rows of more tokens are left out
max_left_out: 0.05  # the share of rows that may be too long or unanswered
val_fraction: 0.1  # of the rows, held out unless there is a val_path
split_seed: 0  # draws them; null takes the last
