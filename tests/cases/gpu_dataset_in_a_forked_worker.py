"""A dataset that lives on the GPU cannot have forked workers."""

import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self):
        self.rows = torch.randn(4, 3).cuda()
        #: self.rows = torch.randn(4, 3)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index]  # origin inexact: cuda-in-forked-worker


loader = DataLoader(Rows(), batch_size=2, num_workers=1, multiprocessing_context="fork")
result = [batch.cuda() for batch in loader]  # site
