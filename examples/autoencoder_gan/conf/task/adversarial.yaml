# Squared error, and from the critic's first update on an adversarial term
_target_: autoencoder.Adversarial
width: 16
latent_noise: 0.2
adversarial_weight: 0.005
start_step: ${phases.critic.start_step}
