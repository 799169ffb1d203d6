"""`torch.cuda` and `torch.accelerator`, with their submodules."""

import importlib
import inspect

import pytest
import torch
from torch import nn

import samedevice

pytestmark = pytest.mark.filterwarnings("ignore")
MEMORY_APIS = [torch.cuda, torch.cuda.memory, torch.accelerator]


@pytest.fixture
def gpus():
    with samedevice.virtual_gpus(2):
        yield


@pytest.mark.parametrize("name", ["cuda", "cuda.memory", "cuda.random", "cuda.profiler"])
def test_each_function_answers_or_says_that_it_cannot(gpus, name):
    module, answered = importlib.import_module(f"torch.{name}"), 0
    for attribute, function in inspect.getmembers(module, inspect.isfunction):
        if attribute[0] == "_":
            continue
        if all(p.default is not p.empty for p in inspect.signature(function).parameters.values()):
            try:
                function()
                answered += 1
            except samedevice.NotSimulatedError:
                continue
    assert answered


def test_the_states_of_all_generators_are_saved_and_restored(gpus):
    states = torch.cuda.get_rng_state_all()
    first = torch.rand(2, device="cuda:1")
    torch.cuda.set_rng_state_all(states)
    assert len(states) == 2 and torch.equal(torch.rand(2, device="cuda:1"), first)


def test_settings_are_read_back(gpus):
    torch.cuda.set_per_process_memory_fraction(0.5, 1)
    torch.cuda.set_sync_debug_mode("error")
    assert [torch.cuda.get_per_process_memory_fraction(index) for index in (0, 1)] == [1, 0.5]
    assert torch.cuda.get_sync_debug_mode() == 2


@pytest.mark.cuda
def test_a_virtual_gpu_has_every_property_of_a_real_one():
    real = {name for name in dir(torch.cuda.get_device_properties(0)) if name[0] != "_"}
    with samedevice.virtual_gpus():
        assert real <= {*dir(torch.cuda.get_device_properties(0))}


@pytest.mark.parametrize("api", MEMORY_APIS)
def test_memory_counters_give_the_bytes_of_live_tensors(gpus, api):
    kept = torch.zeros(100, device="cuda:1")
    view, passing = kept[:10], kept.double()
    del kept, passing
    assert [api.memory_allocated(index) for index in (0, 1)] == [0, 400]
    assert api.max_memory_allocated(1) == 1200
    api.reset_peak_memory_stats(1)
    del view
    assert (api.memory_allocated(1), api.max_memory_allocated(1)) == (0, 400)


def test_gradients_count_as_memory(gpus):
    layer = nn.Linear(10, 10, bias=False).cuda()
    layer(torch.ones(10).cuda()).sum().backward()
    assert torch.cuda.memory_allocated() == 2 * 400
    assert torch.cuda.mem_get_info() == (80 * 2**30 - 800, 80 * 2**30)


def test_the_report_has_the_peak_whatever_the_program_resets():
    with samedevice.check(virtual_gpus=3) as report:
        torch.zeros(100, device="cuda:0")
        torch.cuda.reset_peak_memory_stats()
        torch.zeros(10, device="cuda:2")
    assert report.peak_memory == {"cuda:0": 400, "cuda:2": 40}


def test_profilers_record_the_cpu_and_print_no_warning(gpus, capfd):
    with torch.autograd.profiler.emit_nvtx(), torch.cuda.profiler.profile():
        x = torch.ones(2).cuda()
    with torch.autograd.profiler.profile(use_device="cuda") as profile:
        x.sin()
    assert "aten::sin" in {event.key for event in profile.key_averages()}
    assert "CUDA" not in capfd.readouterr().err


def test_comm_copies_between_gpus(gpus):
    from torch.cuda import comm

    def blanks(size):
        return [torch.zeros(size, device=index) for index in (0, 1)]

    x = torch.arange(4.0).cuda()
    for copies in (comm.broadcast(x, [0, 1]), comm.broadcast(x, out=blanks(4))):
        assert [(copy.device.index, copy.tolist()) for copy in copies] == [
            (index, [0, 1, 2, 3]) for index in (0, 1)
        ]
    halves = comm.scatter(x, out=blanks(2))
    assert comm.reduce_add(halves).tolist() == [2, 4]
    assert comm.gather(halves, out=torch.zeros(4)).tolist() == [0, 1, 2, 3]
