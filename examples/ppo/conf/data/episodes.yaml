# The seeds of episodes
train: {_target_: ppo.seeds, first: 1000, count: 100000}
val: {_target_: ppo.seeds, first: 0, count: 32}
