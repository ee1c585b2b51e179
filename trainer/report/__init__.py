"""Compares run folders: which setting won, and can I believe it? Imports neither torch nor Hydra."""
