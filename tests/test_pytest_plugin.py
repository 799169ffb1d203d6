"""The plugin, in runs of pytest that are processes of their own."""

import re
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from commands import python

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
PLUGIN = PROJECT["project"]["entry-points"]["pytest11"]["samedevice"]

CONFTEST = "import torch\nassert torch.cuda.device_count() == 2\n"
SUITE = """
    import unittest, pytest, torch
    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

    def mix():
        return torch.ones(2).cuda() + torch.ones(2)

    @pytest.fixture(scope="module")
    def shared():
        return torch.ones(2, device="cuda:1")

    @pytest.fixture
    def broken():
        return mix()

    def test_clean(shared): assert shared.sum() == 2
    def test_fault(): assert mix().sum() == 4
    def test_same_fault(): mix()
    def test_fault_and_failure(): assert mix().sum() == 5
    def test_fixture(broken): pass
    def test_still_on_its_gpu(shared): assert shared.device.index == 1
    def test_beyond(): torch.cuda.CUDAGraph()

    def test_expected():
        with pytest.raises(RuntimeError):
            mix()

    def test_skips_too_late():
        mix()
        pytest.skip()

    @pytest.mark.xfail(raises=RuntimeError, strict=True)
    def test_known(): mix()

    def test_ignored():
        torch.ones(1).cuda().numpy()  # samedevice: ignore[gpu-tensor-on-host]

    class Old(unittest.TestCase):
        def test_unittest(self): mix()
"""
OUTCOMES = {
    "PASSED": {"clean", "still_on_its_gpu", "expected", "ignored"},
    "FAILED": {"fault", "same_fault", "fault_and_failure", "skips_too_late", "unittest"},
    "ERROR": {"fixture"},
    "XFAIL": {"known"},
}


@pytest.fixture
def run(tmp_path):
    def run(source, *flags):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        words = ("-m", "pytest", "-p", PLUGIN, "-p", "no:cacheprovider", "-rA", *flags)
        return python(*words, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")

    return run


def outcomes(done):
    found = {}
    for outcome, name in re.findall(r"^([A-Z]+) \S+::test_(\w+)", done.stdout, re.MULTILINE):
        found.setdefault(outcome, set()).add(name)
    return found


@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n", "2")], ids=["alone", "xdist"])
def test_skipped_tests_run_and_a_fault_fails_its_test(run, tmp_path, flags):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    done = run(SUITE, "--samedevice", "--virtual-gpus", 2, *flags)
    assert (done.returncode, outcomes(done)) == (1, OUTCOMES)
    assert done.stdout.count("origin: made without `device=`") >= 6
    assert "assert tensor(4., device='cuda:0') == 5" in done.stdout
    assert "origin test_it.py:6:35) in 7 tests" in done.stdout
    assert "1 error (hit 7 times), 1 suppressed; 11 tests ran on virtual GPUs" in done.stdout
    assert "unchecked: test_it.py::test_beyond was skipped: torch.cuda.CUDAGraph" in done.stdout


def test_without_the_flag_it_is_inert_and_imports_no_torch(run):
    done = run("import sys\ndef test_it(): assert 'torch' not in sys.modules", "--strict-markers")
    assert (done.returncode, "= samedevice =" in done.stdout) == (0, False)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_the_marker_and_the_fixture_cover_single_tests(run):
    done = run("""
        import pytest, torch

        @pytest.fixture
        def x():
            return torch.ones(2).cuda()

        @pytest.mark.samedevice(virtual_gpus=2)
        def test_marked(x): assert (x.is_cuda, torch.cuda.device_count()) == (True, 2)
        def test_between(): assert not torch.cuda.is_available()
        def test_fixture(x, virtual_gpu): x * torch.ones(2)
        @pytest.mark.samedevice(gpus=2)
        def test_misspelled(): pass

        @pytest.mark.samedevice
        class TestShared:
            @pytest.fixture(scope="class")
            @staticmethod
            def y(): return torch.ones(2).cuda()
            def test_first(self, y): assert y.is_cuda
            def test_second(self, y): assert y.is_cuda

        def test_after(): assert not torch.cuda.is_available()
    """)
    passed = {"marked", "between", "first", "second", "after"}
    assert outcomes(done) == {"PASSED": passed, "FAILED": {"fixture", "misspelled"}}
    assert "its only argument is `virtual_gpus`" in done.stdout


def test_under_check_a_marked_test_leaves_its_faults_to_the_one_report(tmp_path):
    source = "import torch\ndef test_it(virtual_gpu): torch.ones(1).cuda().numpy()"
    (tmp_path / "test_it.py").write_text(source)
    words = ("-m", "samedevice", "check", "-m", "pytest", "-p", PLUGIN)
    done = python(*words, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (done.returncode, "1 error; pytest ran to its end" in done.stderr) == (1, True)


def test_a_fault_at_import_fails_the_run(run):
    source = "import torch\ntorch.ones(1).cuda().numpy()\ndef test_it(): pass"
    done = run(source, "--samedevice")
    assert (done.returncode, outcomes(done)) == (1, {"PASSED": {"it"}})
    assert "met outside any test" in done.stdout


def test_a_bug_of_ours_is_an_internal_error_even_in_a_test_that_may_fail(run):
    source = """
        import pytest, torch

        @pytest.mark.xfail
        def test_it(monkeypatch):
            monkeypatch.delattr("samedevice.runtime.healer.Healer._faults_to_heal")
            torch.ones(1).cuda().numpy()
    """
    done = run(source, "--samedevice")
    assert done.returncode == pytest.ExitCode.INTERNAL_ERROR
    assert "This is a bug in samedevice" in done.stdout


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--virtual-gpus=2"], "", "needs --samedevice"),
        (["--samedevice", "--virtual-gpus=0"], "", "a number from 1 to 64"),
        (["--samedevice"], "ignroe = []", "did you mean `ignore`?"),
    ],
)
def test_bad_input_is_a_usage_error(run, tmp_path, flags, settings, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.samedevice]\n{settings}")
    done = run("def test_it(): pass", *flags)
    assert (done.returncode, message in done.stderr) == (pytest.ExitCode.USAGE_ERROR, True)
