"""Cut passes, the timeout and protected saves."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch.utils.data import DataLoader, IterableDataset

from commands import samedevice
from samedevice.runtime.cuts import short_passes
from samedevice.runtime.saves import protected_saves
from samedevice.runtime.scratch import Scratch

OLD, NEW = {"w": torch.zeros(2)}, {"w": torch.ones(2)}


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_every_pass_is_cut_and_the_length_agrees(tmp_path, options):
    loader = DataLoader(range(10), batch_size=2, **options)
    with short_passes(2, tmp_path / "cut"):
        passes = [[batch.tolist() for batch in loader] for _ in range(2)]
        assert (passes, len(loader)) == ([[[0, 1], [2, 3]]] * 2, 2)
        assert len(list(DataLoader(Endless()))) == 2
    assert (tmp_path / "cut").exists()
    assert len(loader) == len(list(loader)) == 5


def test_a_loader_that_is_short_enough_is_not_called_cut(tmp_path):
    with short_passes(2, tmp_path / "cut"):
        assert len(list(DataLoader(range(2)))) == 2
    assert not (tmp_path / "cut").exists()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Beside it, in the working directory, `best` and `run/best` hold weights from earlier."""
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for name in ("best", "run/best"):
        torch.save(OLD, name)
        os.utime(name, (1e9, 1e9))
    return Scratch.at(Path(tempfile.mkdtemp(dir=tmp_path)))


def by_name(path):
    torch.save(NEW, f=Path(path))


def by_file_object(path):
    with open(path, "wb") as file:  # noqa: PTH123
        torch.save(NEW, file)


def by_buffer(path):
    buffer = io.BytesIO()
    torch.save(NEW, buffer)
    Path(path).write_bytes(buffer.getvalue())


def by_update(path):
    with Path(path).open("r+b") as file:
        file.truncate()
        torch.save(NEW, file)


def by_rename(path):
    descriptor, draft = tempfile.mkstemp(prefix="draft", dir=".")
    with os.fdopen(descriptor, "wb") as file:
        torch.save(NEW, file)
    Path(draft).replace(path)


def by_copy(path):
    torch.save(NEW, "last")
    shutil.copyfile("last", path)


def after_deleting(path):
    Path(path).unlink()
    torch.save(NEW, path)


def after_rotating(path):
    Path(path).rename("previous")
    torch.save(NEW, path)
    assert torch.load("previous")["w"].tolist() == [0, 0]


def by_linking(path):
    torch.save(NEW, "last")
    Path(path).unlink()
    os.link("last", path)


def by_a_symbolic_link(path):
    torch.save(NEW, "last")
    Path(path).unlink()
    Path(path).symlink_to("last")


def after_emptying(path):
    Path(path).write_text("")
    torch.save(NEW, path)


def through_a_link(path):
    Path("link").symlink_to(path)
    torch.save(NEW, "link")
    torch.save(NEW, path)


@pytest.mark.parametrize(
    "save",
    [
        by_name,
        by_file_object,
        by_buffer,
        by_update,
        by_rename,
        by_copy,
        after_deleting,
        after_rotating,
        after_emptying,
        by_linking,
        by_a_symbolic_link,
        through_a_link,
    ],
)
def test_old_weights_stay_and_the_program_reads_back_its_own(scratch, save):
    before = Path("best").read_bytes()
    with protected_saves(scratch):
        save("best")
        read = [torch.load("best"), torch.load("./best", mmap=True)]
        read.append(torch.load(io.BytesIO(Path("best").read_bytes())))
    assert [state["w"].tolist() for state in read] == [[1, 1]] * 3
    assert Path("best").read_bytes() == before
    assert scratch.spared() == [str(Path("best").absolute())]
    assert not list(Path().glob("draft*"))


@pytest.mark.parametrize("old", ["legacy", "pickle", "safetensors"])
def test_weights_are_known_by_their_content(scratch, old):
    if old == "legacy":
        torch.save(OLD, "best", _use_new_zipfile_serialization=False)
    elif old == "pickle":
        Path("best").write_bytes(pickle.dumps(torch.nn.Linear(2, 2)))
    else:
        safetensors.torch.save_file(OLD, "best")
    before = Path("best").read_bytes()
    with protected_saves(scratch):
        by_file_object("best")
    assert Path("best").read_bytes() == before


def test_safetensors_are_protected(scratch):
    safetensors.torch.save_file(OLD, "model")
    with protected_saves(scratch):
        safetensors.torch.save_file(NEW, "model")
        assert safetensors.torch.load_file("model")["w"].tolist() == [1, 1]
        with safetensors.safe_open("model", "pt") as file:
            assert file.get_tensor("w").tolist() == [1, 1]
    assert safetensors.torch.load_file("model")["w"].tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
def test_torchscript_is_protected(scratch):
    traced = torch.jit.trace(torch.nn.ReLU(), torch.ones(1))
    with protected_saves(scratch):
        torch.jit.save(traced, "best")
        assert torch.jit.load("best")(-torch.ones(1)).item() == 0
    assert torch.load("best")["w"].tolist() == [0, 0]


def test_a_folder_of_old_weights_is_not_deleted(scratch):
    with protected_saves(scratch):
        shutil.rmtree("run")
        Path("run").mkdir()
        torch.save(NEW, "run/best")
    assert torch.load("run/best")["w"].tolist() == [0, 0]
    assert scratch.spared() == [str(Path(name).absolute()) for name in ("run", "run/best")]


def test_a_folder_seems_empty_once_its_old_weights_are_deleted(scratch):
    with protected_saves(scratch):
        Path("run/best").unlink()
        Path("run").rmdir()
    assert torch.load("run/best")["w"].tolist() == [0, 0]


def test_other_writes_happen(scratch):
    Path("log").write_bytes(b"old")
    with protected_saves(scratch):
        Path("log").write_bytes(b"new")
        torch.save(OLD, "fresh")
        torch.save(NEW, "fresh")
        with tempfile.TemporaryDirectory(dir=".") as folder:
            torch.save(NEW, f"{folder}/weights")
        with tempfile.NamedTemporaryFile(dir=".") as file:
            torch.save(NEW, file.name)
            assert torch.load(file)["w"].tolist() == [1, 1]
        with pytest.raises(FileExistsError):
            Path("run").mkdir()
    assert (Path("log").read_bytes(), torch.load("fresh")["w"].tolist()) == (b"new", [1, 1])
    assert not Path(folder).exists()
    assert scratch.spared() == []


def test_open_still_acts_like_a_builtin(scratch):
    original = open
    with protected_saves(scratch):
        holder = type("Holder", (), {"opener": open})()
        holder.opener("best", "rb").close()
        assert pickle.loads(pickle.dumps(open)) is open is io.open
    assert open is original


LONG_JOB = """
import time, torch
for batch in torch.utils.data.DataLoader(range(10**9)):
    batch.cuda() + torch.ones(1)
torch.save({"w": torch.ones(2)}, "best.pt")
print(torch.load("best.pt")["w"].sum().item(), flush=True)
while True:
    try:
        time.sleep(60)
    except Exception:
        pass
"""


def test_a_long_job_is_cut_stopped_and_kept_from_the_old_weights(tmp_path):
    (tmp_path / "train.py").write_text(LONG_JOB)
    (tmp_path / "pyproject.toml").write_text("[tool.samedevice]\nsteps = 100\ntimeout = 3")
    torch.save(OLD, tmp_path / "best.pt")
    done = samedevice("check", "--steps", 2, "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "2.0\n")
    assert "1 error (hit 2 times); train.py did not finish" in done.stderr
    assert "ended after 2 batches; the program was stopped after 3 s\n" in done.stderr
    assert "left as it was: best.pt\n" in done.stderr
    assert torch.load(tmp_path / "best.pt")["w"].sum() == 0


def test_on_a_terminal_a_finding_shows_before_the_program_ends(tmp_path):
    pty = pytest.importorskip("pty")
    script = tmp_path / "train.py"
    script.write_text("import sys, torch\ntorch.ones(1).cuda().numpy()\nsys.stderr.write('end\\n')")
    reader, writer = pty.openpty()
    words = [sys.executable, "-m", "samedevice", "check", "--color", "never", script]
    subprocess.run(words, stderr=writer, timeout=180)
    with os.fdopen(writer), os.fdopen(reader) as terminal:
        first, second = terminal.readline(), terminal.readline()
    assert (first.startswith("error[gpu-tensor-on-host]"), second) == (True, "end\n")
