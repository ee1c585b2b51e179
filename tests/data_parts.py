"""Small data sets of images, and a model for them. Ranks import this module too."""

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class Pictures(Dataset):
    """Images of 6 × 6 in three classes, with fresh noise at every read."""

    def __init__(self, size=40, seed=0, **_):
        self.x = torch.randn(size, 1, 6, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + 0.1 * torch.randn(1, 6, 6), int(self.x[i, 0, 0, :3].argmax())


class PictureStream(IterableDataset):
    num_classes = 3

    def __iter__(self):
        pictures = Pictures()
        return (pictures[i] for i in range(len(pictures)))


def picture_net(inputs=None, outputs=5):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, outputs))
