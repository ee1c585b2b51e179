"""Judges a built run. `run.py` lists the checks in their order. Each returns, or raises with the cause and the fix."""
