# Two small MLPs, for the policy and for the value
_target_: ppo.ActorCritic
observations: 4
actions: 2
width: 64
