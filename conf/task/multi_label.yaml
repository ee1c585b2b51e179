# Binary cross-entropy for each of a sample's labels
_target_: trainer.tasks.MultiLabel
