"""Train a model: python train.py optimizer=gmuon scheduler=cosine. See --help."""

import sys

from trainer.cli import train

if __name__ == "__main__":
    sys.exit(train())
