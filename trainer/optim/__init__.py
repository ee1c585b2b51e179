"""Optimizers for any PyTorch loop. They import nothing else of this package, and no Hydra."""

from trainer.optim.muon import GMuon, Muon, NorMuon
from trainer.optim.newton_schulz import orthogonalize
from trainer.optim.shards import is_right_on_shards, local
from trainer.optim.standard import SGD, AdamW

__all__ = ["SGD", "AdamW", "GMuon", "Muon", "NorMuon", "is_right_on_shards", "local", "orthogonalize"]
