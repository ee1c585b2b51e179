# Cross-entropy; reports top-1 and top-5 accuracy
_target_: trainer.tasks.Classification
label_smoothing: 0.0
