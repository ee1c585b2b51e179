"""Labelled images, from folders or from the files of Fashion-MNIST and CIFAR-10."""
