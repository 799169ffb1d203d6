"""The copy was taken before the model moved."""

from torch import nn

model = nn.Linear(4, 4)
shadow = [p.detach().clone() for p in model.parameters()]  # origin: copied-before-move
#: shadow = [p.detach().clone() for p in model.cuda().parameters()]
model.cuda()
for old, p in zip(shadow, model.parameters(), strict=True):
    old.lerp_(p.detach() + 1, 0.1)  # site
result = shadow
