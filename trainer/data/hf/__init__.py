"""`data=hf_dataset`: what the `datasets` library loads, as text, chat or labelled images."""
