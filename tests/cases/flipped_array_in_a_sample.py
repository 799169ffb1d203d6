"""A flipped view has a negative stride, which no tensor can have."""

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Flipped(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        row = np.arange(3.0) + index
        return row[:: (-1) ** index], index  # origin: uncollatable-sample
        #: return row[:: (-1) ** index].copy(), index


result = list(DataLoader(Flipped(), batch_size=2, num_workers=1))  # site
