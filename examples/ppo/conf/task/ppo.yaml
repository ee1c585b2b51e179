# The clipped objective, with a value loss
_target_: ppo.Ppo
environment: CartPole-v1
discount: 0.99
gae_lambda: 0.95
clip: 0.2
value_weight: 5.0
