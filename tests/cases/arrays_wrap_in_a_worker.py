"""A worker stacks into the first sample's dtype, so 300 becomes 44."""

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Labels(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        labels = np.array([300], "i2") if index == 1 else np.array([7], "u1")
        return {"labels": labels}  # origin: mixed-sample-dtypes
        #: return {"labels": labels.astype("i2")}


loader = DataLoader(Labels(), batch_size=2, num_workers=1, multiprocessing_context="fork")
result = [batch["labels"].long() for batch in loader]  # site
