"""Most scans are int16, but a few were saved as float32, so a worker crashes now and then.

python examples/mixed_dtypes.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import samedevice


def save_scans(folder):
    rng = np.random.default_rng(0)
    for field in ("image", "mask"):
        (folder / field).mkdir()
    for index in range(40):
        image = rng.integers(1000, size=(4, 24, 24), dtype=np.int16)
        np.save(
            folder / f"image/image{index}.npy", image * np.float32(0.5) if index == 21 else image
        )
        np.save(folder / f"mask/mask{index}.npy", (image[0] > 500).astype(np.uint8))


def main(folder):
    save_scans(folder)
    scans = samedevice.FileDataset(image=folder / "image/*.npy", mask=folder / "mask/*.npy")

    print(samedevice.audit(scans))

    collate = samedevice.Collate(dtype={"image": torch.float32, "mask": torch.int64})
    loader = DataLoader(scans, batch_size=4, num_workers=2, collate_fn=collate)
    dtypes = [batch["image"].dtype for batch in samedevice.DeviceLoader(loader)]
    print(len(dtypes), "batches of", *set(dtypes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
