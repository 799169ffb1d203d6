"""Samples on two devices meet in the user's own collate function."""

import torch
from torch.utils.data import DataLoader, Dataset


class Cached(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        row = torch.full((3,), float(index))
        return row.cuda() if index == 2 else row  # origin: mixed-sample-devices
        #: return row


def collate(samples):
    return torch.stack(samples)  # site


result = [batch.cuda() for batch in DataLoader(Cached(), batch_size=4, collate_fn=collate)]
