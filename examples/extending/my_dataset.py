"""fedward run tiny --set data.name=my_dataset:digits"""

import torch
from sklearn.datasets import load_digits

from fedward.data.dataset import Dataset, Examples


def digits(path):
    """The 8 × 8 digits that come with scikit-learn. `path` is `data.path`, or None."""
    source = load_digits()
    images = torch.from_numpy(source.images * 255 / 16).to(torch.uint8)[:, None]
    examples = Examples(images, torch.from_numpy(source.target).long())
    return Dataset(examples[:1400], examples[1400:], classes=tuple("0123456789"), mean=(0.3,), std=(0.38,))
