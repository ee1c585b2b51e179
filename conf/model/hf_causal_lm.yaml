# A Hugging Face causal language model by name; needs transformers
_target_: trainer.models.hf.hf_causal_lm
name: distilbert/distilgpt2
pretrained: true
vocab_size: null  # from the data
block_size: null  # from the data
lora_rank: null  # null trains all weights; LoRA needs peft
lora_alpha: null  # null: twice the rank
lora_dropout: null
lora_target_modules: null  # names such as [q_proj,v_proj]; null: every linear layer but the head
