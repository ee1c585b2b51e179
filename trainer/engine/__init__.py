"""The training loop, and what it calls. Start with loop.py."""
