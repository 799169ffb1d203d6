"""A file that is sent to a GPU that the machine lacks."""

import io

import torch

file = io.BytesIO()
torch.save(torch.ones(2), file)
file.seek(0)
result = torch.load(file, map_location="cuda:5")  # site origin: missing-gpu
#: result = torch.load(file, map_location="cuda:0")
