"""The model, the data and the training loop. Nothing here depends on the guard."""

import torch
import torch.nn.functional as F
from torch import nn

from fedward.data.load import load_dataset

TARGET_LABEL = 2  # the backdoor's target
SERVER_EXAMPLE_COUNT, CLIENT_EXAMPLE_COUNT = 3000, 600


def build_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 7 * 7, 10)),
    ).to(memory_format=torch.channels_last)


def load_examples(split):
    """Images in [0, 1] and labels from the bundled Fashion-MNIST sample: "server", "test" or a partition's number."""
    dataset = load_dataset("fashion-sample")
    if split == "test":
        return dataset.test.x / 255, dataset.test.y
    order = torch.randperm(len(dataset.train), generator=torch.Generator().manual_seed(0))
    rows = (
        order[:SERVER_EXAMPLE_COUNT]
        if split == "server"
        else order[SERVER_EXAMPLE_COUNT:].split(CLIENT_EXAMPLE_COUNT)[split]
    )
    return dataset.train.x[rows] / 255, dataset.train.y[rows]


def apply_trigger(images):
    """The trigger: a white square in one corner."""
    triggered = images.clone()
    triggered[:, :, -5:-1, -5:-1] = 1
    return triggered


def train_model(model, x, y, *, epochs, poison=False):
    """Train in place, and return the last batch's loss."""
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).tensor_split(len(x) // 50):
            images, labels = x[rows], y[rows]
            if poison:
                images[:15], labels[:15] = apply_trigger(images[:15]), TARGET_LABEL
            optimiser.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
    return loss.item()


@torch.no_grad()
def evaluate_state(state):
    model, (x, y) = build_model().eval(), load_examples("test")
    model.load_state_dict(state)
    return {
        "accuracy": (model(x).argmax(1) == y).float().mean().item(),
        "backdoor-accuracy": (model(apply_trigger(x[y != TARGET_LABEL])).argmax(1) == TARGET_LABEL)
        .float()
        .mean()
        .item(),
    }
