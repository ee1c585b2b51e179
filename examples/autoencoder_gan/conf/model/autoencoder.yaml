# A small convolutional autoencoder
_target_: autoencoder.Autoencoder
size: 64  # numbers in a latent
width: 16
