"""Cut the bundled sample from Debian's dataset-fashion-mnist: `python scripts/cut_sample.py`."""

from pathlib import Path
from typing import Any

import numpy as np

from fedward.data.builtin.images import DEBIAN_FASHION_PATH, FASHION_MNIST

SAMPLE_PATH = Path(__file__).parents[1] / "src/fedward/data/bundled/fashion-sample.npz"
EXAMPLES_PER_CLASS = {"train": 750, "test": 150}  # as many as fit in 4 MB


def main() -> None:
    dataset = FASHION_MNIST(DEBIAN_FASHION_PATH)
    arrays: dict[str, Any] = {}
    for split, count in EXAMPLES_PER_CLASS.items():
        examples = getattr(dataset, split)
        x, y = examples.x.numpy(), examples.y.numpy()
        indices = np.sort(np.concatenate([np.flatnonzero(y == label)[:count] for label in np.unique(y)]))
        arrays |= {f"x_{split}": x[indices], f"y_{split}": y[indices].astype(np.uint8)}
    np.savez_compressed(SAMPLE_PATH, **arrays)
    print(f"{SAMPLE_PATH}: {SAMPLE_PATH.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
