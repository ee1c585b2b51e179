"""The rules for batch, length and learning rate: pure functions of numbers, with no torch."""
