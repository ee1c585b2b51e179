# A pretrained encoder with a new head
_target_: classify.classifier
name: distilbert/distilbert-base-uncased
