# Cross-entropy plus Dice, for masks of class numbers
_target_: trainer.tasks.Segmentation
dice_weight: 1.0
ignore_index: -100
