"""A small classifier that trains on the CPU, and has four faults on a GPU.

samedevice check examples/train.py
samedevice run --virtual-gpus 1 examples/train.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.linspace(0.5, 1.5, 8)
        self.hidden = nn.Linear(8, 16)
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.hidden(x * self.scale).relu()
        noise = torch.randn(hidden.shape)
        return self.out(hidden + noise / 10)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.randn(256, 8)
loader = DataLoader(TensorDataset(points, points[:, :3].argmax(1)), batch_size=32)
model = Classifier().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(5):
    for x, labels in loader:
        loss = F.cross_entropy(model(x.to(device)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

predicted = model(points.to(device)).argmax(1).numpy()
accuracy = (predicted == points[:, :3].argmax(1).numpy()).mean()
print(f"loss {loss.item():.4f}, accuracy {accuracy:.1%}")
