"""Teaches a pretrained model to rewrite dates, and asks it with transformers alone. The rows are made up.

trainer-train --config-dir conf experiment=dates hydra.run.dir=runs/dates
trainer-export runs/dates tuned --hf
python ask.py tuned "In ISO format, the 9th of November 1989 is"
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
