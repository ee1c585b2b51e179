# Next-token cross-entropy; reports perplexity
_target_: trainer.tasks.LanguageModel
label_smoothing: 0.0
shift_labels: false
