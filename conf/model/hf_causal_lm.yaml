# A Hugging Face causal language model by name; needs transformers
_target_: trainer.models.hf.hf_causal_lm
name: distilbert/distilgpt2
revision: null  # a branch, a tag or a commit on the Hub; null: the newest, which the run records
pretrained: true
dtype: null  # of the weights; null: float32, but for LoRA's frozen base that of hardware.precision
attn_implementation: null  # as in transformers
vocab_size: null  # from the data
block_size: null  # from the data
lora_rank: null  # null trains all weights; LoRA needs peft
lora_alpha: null  # null: twice the rank
lora_dropout: null
lora_target_modules: null  # names such as [q_proj,v_proj]; null: every linear layer but the head
