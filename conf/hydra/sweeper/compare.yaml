# Tunes each candidate on the same budget, confirms on fresh seeds, and says which is better
_target_: hydra_plugins.trainer_compare.CompareSweeper
tune: [optimizer.lr]  # each on a grid of factor 2, from the config's own value
seeds: 3  # fresh ones, the same for all candidates
lengths: [1]  # multiples of the run's length; three or more give a speed-up
max_runs: 60  # shared equally among the candidates
ladder: []  # larger runs, each as overrides, to which the tuned candidates are transferred
forecast: null  # the overrides of a run whose loss is forecast from the ladder; it is not run
over: null  # a swept key, such as data.fold, whose values are repeats as seeds are
allow_unequal_data: false  # true lets a candidate win although it has seen more data
