"""Samples of different lengths cannot be stacked."""

import torch
from torch.utils.data import DataLoader, Dataset


class Sentences(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"ids": torch.arange(3 + index // 3)}  # origin crashes: ragged-samples
        #: return {"ids": torch.arange(3)}


result = list(DataLoader(Sentences(), batch_size=4))  # site
