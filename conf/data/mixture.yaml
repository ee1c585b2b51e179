# Several data sets in fixed shares: data.sources.NAME={weight, dataset}
defaults:
  - override /task@_global_.task: language_model  # for images, add task=classification

_target_: trainer.data.mixture.mixture
sources: {}
test_path: null  # scored whole when the run has finished
