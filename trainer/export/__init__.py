"""What a finished run gives back: its model, its weights as safetensors, or a folder for transformers."""
