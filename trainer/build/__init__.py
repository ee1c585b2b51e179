"""From a config to objects: the model, the optimizers, the check before a run, and the printed plan."""
