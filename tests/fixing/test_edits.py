"""The very edits. In each script, `-` marks a line that must go and `+` one that must come."""

import pytest

from fixing.mending import HEADER, mended, write

EDITS = {
    "a method follows its input, and not a global": """
         device = "cuda"
         class Net(nn.Module):
             def forward(self, x, mask=None):
        -        return x * mask * torch.ones(2)  # é
        +        return x * mask * torch.ones(2, device=x.device)  # é
         Net()(torch.ones(2, device=device), torch.ones(2, device=device))
    """,
    "one argument to a line": """
         x = torch.ones(2).cuda()
         y = x + torch.full(
             (2,),
             3.0,  # three
        +    device=x.device,
         )
    """,
    "a helper's result is moved by its caller": """
         device = "cuda"
         def ramp(n):
             return torch.arange(n)
         class Net(nn.Module):
             def forward(self, x):
        -        return x * ramp(2)
        +        return x * ramp(2).to(x.device)
         Net()(torch.ones(2).to(device)), ramp(2).numpy()
    """,
    "a batch moves like its sibling, and the dataset stays": """
         device = "cuda"
         xs, ys = torch.ones(8, 2), torch.ones(8, 2)
         for i in range(2):
             x, y = xs[i::2], ys[i::2]
             x = x.to(device, non_blocking=True)
        +    y = y.to(device, non_blocking=True)
             x - y
    """,
    "a whole dict": """
         device, net = "cuda", nn.Bilinear(1, 1, 1).cuda()
         rows = [{"input1": torch.ones(1), "input2": torch.ones(1)}]
         for batch in torch.utils.data.DataLoader(rows):
        +    batch = {k: v.to(device) for k, v in batch.items()}
             net(**batch)
    """,
    "the device is chosen too late": """
        +device = torch.device("cuda")
        -net = nn.Linear(2, 2)
        +net = nn.Linear(2, 2).to(device)
        -device = torch.device("cuda")
         net(torch.ones(2).to(device))
    """,
    "a buffer, in the file's own quotes": """
         class Net(nn.Module):
             def __init__(self):
                 super().__init__()
        -        self.shift = torch.ones(2)  # per channel
        +        self.register_buffer('shift', torch.ones(2), persistent=False)  # per channel
             def forward(self, x):
                 return x + self.shift
         Net().to('cuda')(torch.ones(2).to('cuda'))
    """,
    "a helper becomes a module": """
        -class Shift:
        +class Shift(nn.Module):
             def __init__(self):
        +        super().__init__()
        -        self.by = torch.ones(2)
        +        self.register_buffer("by", torch.ones(2), persistent=False)
        -    def __call__(self, x):
        +    def forward(self, x):
                 return x + self.by
         net = nn.Identity()
         net.shift = Shift()
         net.cuda().shift(torch.ones(2).cuda())
    """,
    "a layer goes to the constructor": """
         class Net(nn.Module):
             def __init__(self):
                 super().__init__()
                 self.first = nn.Linear(2, 2)
        +        self.norm = nn.LayerNorm(2)
                 self.last = nn.Linear(2, 2)
             def forward(self, x):
                 x = self.first(x)
        -        norm = nn.LayerNorm(2)
        -        return self.last(norm(x))
        +        return self.last(self.norm(x))
         Net().cuda()(torch.ones(2).cuda())
    """,
    "numbers are collected on the host": """
         losses = []
         for _ in range(2):
        -    losses.append(torch.ones(2).cuda().sum())
        +    losses.append(torch.ones(2).cuda().sum().item())
         np.mean(losses)
    """,
    "lengths without a name": """
         x, mask = torch.ones(2, 1, 3).cuda(), torch.ones(1, 2).long().cuda()
        -nn.utils.rnn.pack_padded_sequence(x, mask.sum(1))
        +nn.utils.rnn.pack_padded_sequence(x, mask.sum(1).cpu())
    """,
    "a generator": """
         device = "cuda:0"
        -generator = torch.Generator().manual_seed(0)
        +generator = torch.Generator(device=device).manual_seed(0)
         torch.rand(2, device=device, generator=generator)
    """,
    "a sigmoid that another line needs": """
         x, bce = torch.ones(2).cuda(), nn.functional
         with torch.autocast("cuda"):
        +    logits = x * 2
        -    chance = torch.sigmoid(x * 2)
        +    chance = torch.sigmoid(logits)
        -    bce.binary_cross_entropy(chance, x)
        +    bce.binary_cross_entropy_with_logits(logits, x)
             chance.round()
    """,
    "a move out of a dataset leaves no trace, and comes back in the loop": """
         class Rows(list):
             def __getitem__(self, index):
                 row = torch.ones(2)
        -        row = row.cuda()
                 return row
         net = nn.Linear(2, 2).cuda()
         for rows in torch.utils.data.DataLoader(Rows([0]), pin_memory=True):
        +    rows = rows.to(next(net.parameters()).device)
             net(rows)
    """,
    "an early cast would lose the gaps, which nothing prints": """
         stamps = torch.from_numpy(1.7e9 + np.arange(4.0)).cuda()
         gaps = stamps - stamps[0]
        -nn.Linear(4, 1).cuda()(gaps)
        +nn.Linear(4, 1).cuda()(gaps.float())
    """,
    "an early cast would change what is printed": """
         stamps = torch.from_numpy(1.7e9 + np.arange(2.0)).cuda()
         print((stamps[1] - stamps[0]).item())
        -nn.Linear(2, 1).cuda()(stamps)
        +nn.Linear(2, 1).cuda()(stamps.float())
    """,
    "a copy would lose the running statistics": """
         net = nn.Identity()
         net.stats = [torch.zeros(2), torch.ones(2)]
         net.cuda()
         x = torch.rand(3, 2).cuda()
         nn.functional.batch_norm(x, net.stats[0], net.stats[1], training=True)
    """,
    "a copy would lose a later write": """
         x = torch.ones(2).cuda()
        -totals = torch.zeros(3, 2)
        +totals = torch.zeros(3, 2, device=x.device)
         for total in totals:
             x * total
             total.add_(1)
    """,
    "a file that can run without CUDA gets no bare move": """
         net, x = nn.Linear(2, 2), torch.ones(2)
         if torch.cuda.is_available():
             x = x.cuda()
         net(x)
    """,
}


def version(marked, dropped):
    lines = [line[8:] for line in marked.splitlines()[1:-1]]
    return "".join(f"{line[1:]}\n" for line in lines if line[0] != dropped)


@pytest.mark.parametrize("name", EDITS)
def test_the_edit(name, tmp_path):
    before, after = version(EDITS[name], "+"), version(EDITS[name], "-")
    state, text = mended(write(tmp_path, before))
    assert text.decode() == HEADER + after
    assert bool(state.open) == (before == after)


@pytest.mark.parametrize("name", ["a layer goes to the constructor", "a generator"])
def test_only_an_edit_that_changes_training_needs_leave(name, tmp_path):
    state, _ = mended(write(tmp_path, version(EDITS[name], "+")), unsafe=False)
    assert bool(state.steps) == (name == "a generator")


def test_a_cast_spares_lines_that_want_float64_even_in_a_program_that_fails(tmp_path):
    body = """
        codes = torch.from_numpy(np.zeros(2)).cuda()
        torch.ones(2, 2).double().cuda() @ codes
        nn.Linear(2, 1).cuda()(codes)
        raise KeyError("a bug of its own")
    """
    state, text = mended(write(tmp_path, body))
    assert "cuda()(codes.float())" in text.decode() and "np.zeros(2)).cuda()" in text.decode()
    assert state.run.crash == "KeyError: 'a bug of its own'"
