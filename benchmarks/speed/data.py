"""Datasets made from the bundled sample, so that the benchmarks run offline."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from fedward.data.dataset import Examples
from fedward.data.load import load_dataset


def load_repeated(path):
    sample = load_dataset("fashion-sample")
    return replace(sample, train=sample.train[torch.arange(len(sample.train)).repeat(10)])


def load_colour(path):
    """In the shape of CIFAR-10's images."""

    def pad_and_repeat(examples):
        return Examples(F.pad(examples.x, (2,) * 4).repeat(1, 3, 1, 1), examples.y)

    sample = load_dataset("fashion-sample")
    return replace(
        sample,
        train=pad_and_repeat(sample.train),
        test=pad_and_repeat(sample.test),
        mean=sample.mean * 3,
        std=sample.std * 3,
    )


def load_200_classes(path):
    """Each class in twenty, by brightness."""

    def relabel(examples):
        rank = examples.x.sum((1, 2, 3)).argsort(stable=True).argsort()
        return Examples(examples.x, 20 * examples.y + 20 * rank // len(examples))

    sample = load_dataset("fashion-sample")
    classes = tuple(map(str, range(200)))
    return replace(sample, train=relabel(sample.train), test=relabel(sample.test), classes=classes)
