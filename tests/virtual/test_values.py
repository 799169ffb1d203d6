"""A program on a virtual GPU gives the bits that it gives on the CPU."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import samedevice


def dropout_net(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
    return model.to(device), lambda: model(torch.randn(4, 2, 5, 5, device=device))


def packed_lstm(device):
    model = nn.LSTM(3, 4, num_layers=2, bidirectional=True).to(device)

    def forward():
        steps = torch.randn(5, 3, 3).to(device)
        packed = rnn.pack_padded_sequence(steps, torch.tensor([2, 5, 3]), enforce_sorted=False)
        return rnn.pad_packed_sequence(model(packed)[0])[0]

    return model, forward


def transformer(device):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).to(device)
    mask = model.generate_square_subsequent_mask(3, device=device)
    return model, lambda: model(*torch.randn(2, 2, 3, 8, device=device), tgt_mask=mask)


def checkpointed(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()).to(device)

    def forward():
        x = torch.randn(2, 4, device=device, requires_grad=True)
        return sum(checkpoint(model, x, use_reentrant=reentrant) for reentrant in (True, False))

    return model, forward


def offloaded(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).to(device)

    def forward():
        with torch.autograd.graph.save_on_cpu():
            return model(torch.randn(2, 4).to(device)).cpu() * torch.tensor(2.0)

    return model, forward


def trained(build, optimizer_class, device):
    torch.manual_seed(0)
    model, forward = build(device)
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        forward().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert {parameter.grad.device.type for parameter in model.parameters()} == {device}
    return samedevice.move(model.state_dict(), "cpu")


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam])
@pytest.mark.parametrize("build", [dropout_net, packed_lstm, transformer, checkpointed, offloaded])
def test_training_is_bit_equal(build, optimizer):
    with samedevice.virtual_gpus():
        virtual = trained(build, optimizer, "cuda")
    torch.testing.assert_close(virtual, trained(build, optimizer, "cpu"), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_inference_keeps_its_values_at_padded_positions():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[0, 0, 0], [0, 1, 1]]).bool()
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with samedevice.virtual_gpus():
            result = model.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
            assert result.is_cuda
    assert torch.equal(result, expected)


def test_a_move_copies():
    array, host = np.ones(2, "f4"), torch.ones(2)
    with samedevice.virtual_gpus():
        moved = [host.cuda(), torch.as_tensor(array, device="cuda"), torch.cuda.FloatTensor(array)]
        back, forced = moved[0].cpu(), moved[0].numpy(force=True)
        for tensor in moved:
            tensor += 1
    assert host.tolist() == array.tolist() == back.tolist() == forced.tolist() == [1, 1]


def test_seeding_the_gpu_alone_seeds_its_draws():
    with samedevice.virtual_gpus():
        draws = []
        for _ in range(2):
            torch.cuda.manual_seed(7)
            draws.append(torch.rand(3, device="cuda").tolist())
        torch.cuda.default_generators[0].manual_seed(7)
        default = torch.rand(3, device="cuda", generator=torch.cuda.default_generators[0])
    assert draws[0] == draws[1] == default.tolist()


def test_a_gpu_generator_survives_pickling():
    with samedevice.virtual_gpus():
        generator = torch.Generator("cuda").manual_seed(5)
        twin = pickle.loads(pickle.dumps(generator))
        first, second = (torch.rand(2, device="cuda", generator=g) for g in (generator, twin))
        assert torch.equal(first, second)


def test_the_scaler_skips_steps_that_overflow_in_half_precision():
    with samedevice.virtual_gpus():
        model = nn.Linear(4, 4).cuda()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
        before, scales = model.weight.clone(), []
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = 4 * model(torch.ones(4, device="cuda")).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [32768, 16384, 8192, 8192, 8192, 8192]
        torch.testing.assert_close(model.weight, before - 3 * 0.1 * 4)


def test_a_kernel_that_only_cuda_has_is_computed_in_float32():
    x = torch.rand(1, 2, 2, 2).half()
    with samedevice.virtual_gpus():
        result = F.avg_pool3d(x.cuda(), 2)
    assert torch.equal(result, F.avg_pool3d(x.float(), 2).half())


def test_files_carry_real_location_tags():
    file = io.BytesIO()
    with samedevice.virtual_gpus(2):
        torch.save({"x": torch.arange(3).to(1)}, file)
    assert b"cuda:1" in zipfile.ZipFile(file).read("archive/data.pkl")
    file.seek(0)
    assert torch.load(file, map_location="cpu")["x"].tolist() == [0, 1, 2]


def test_gradients_reach_hooks_on_their_own_device():
    seen = []
    with samedevice.virtual_gpus(2):
        leaf = torch.ones(2, requires_grad=True)
        stages = [host := leaf * 2, first := host.cuda(), first.to(1)]
        for stage in stages:
            stage.register_hook(lambda gradient: seen.append(str(gradient.device)))
        stages[-1].backward(torch.ones(2, device="cuda:1"))
        assert (seen, leaf.grad.device.type) == (["cuda:1", "cuda:0", "cpu"], "cpu")


def test_a_subclass_keeps_its_overrides():
    class Marked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.dropout:
                return "overridden"
            return super().__torch_function__(func, types, args, kwargs)

    with samedevice.virtual_gpus():
        x = F.relu(torch.ones(2).cuda().as_subclass(Marked))
        assert (type(x), x.is_cuda, F.dropout(x)) == (Marked, True, "overridden")


def test_memory_counts_the_bytes_of_live_tensors():
    with samedevice.virtual_gpus(2):
        kept = torch.zeros(100, device="cuda")
        (kept[:50] * 2).sum()
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (400, 604)
        assert torch.cuda.memory_allocated(1) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("build", [packed_lstm, offloaded])
def test_hardware_trains_to_the_virtual_gpus_values(build):
    """These programs draw on the CPU only, so the numbers are the same."""
    with samedevice.virtual_gpus():
        virtual = trained(build, torch.optim.SGD, "cuda")
    torch.testing.assert_close(
        trained(build, torch.optim.SGD, "cuda"), virtual, rtol=1e-3, atol=1e-4
    )


def test_memory_follows_a_resize():
    with samedevice.virtual_gpus():
        x = torch.empty(0, device="cuda").resize_(100)
        assert torch.cuda.memory_allocated() == 400
        x.untyped_storage().resize_(0)
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 400)
