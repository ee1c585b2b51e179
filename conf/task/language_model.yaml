# Next-token cross-entropy; reports perplexity
_target_: trainer.tasks.LanguageModel
label_smoothing: 0.0  # in training only
shift_labels: false  # for labels that equal the inputs, as in Hugging Face
