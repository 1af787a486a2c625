"""One client after another, each with a DataLoader that transforms one image at a time."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    """Images, with the steps of torchvision's RandomCrop, RandomHorizontalFlip, ToTensor and Normalize."""

    def __init__(self, examples, mean, std, crop, flip):
        self.x, self.y = examples.x.movedim(1, 3).squeeze(3).contiguous().cpu().numpy(), examples.y.tolist()
        self.mean, self.std = torch.tensor([mean, std])[:, :, None, None]
        self.crop, self.flip = crop, flip

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        image = Image.fromarray(self.x[index])
        if self.crop:
            left, top = random.randint(0, 2 * self.crop), random.randint(0, 2 * self.crop)
            image = ImageOps.expand(image, self.crop).crop((left, top, left + image.width, top + image.height))
        if self.flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous().div(255)
        return pixels.sub_(self.mean).div_(self.std), self.y[index]


def make_loaders(context):
    data, dataset = context.experiment.data, context.dataset
    images = [Images(dataset.train[rows], dataset.mean, dataset.std, data.crop, data.flip) for rows in context.shards]
    return [DataLoader(shard, context.experiment.training.batch_size, shuffle=True) for shard in images]


def train_model(model, loader, plan):
    optimiser = torch.optim.SGD(model.parameters(), plan.lr, momentum=plan.momentum, weight_decay=plan.weight_decay)
    device = next(model.train().parameters()).device
    for _ in range(plan.epochs):
        for x, y in loader:
            optimiser.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimiser.step()
    return {key: value.clone() for key, value in model.state_dict().items()}


def average_states(states):
    return {key: (sum(state[key] for state in states) / len(states)).to(like) for key, like in states[0].items()}


def iterate_federated_rounds(context):
    """Yields the model after each round."""
    model, local, clients = context.make_model(), context.make_model(), make_loaders(context)
    while True:
        replies = []
        for loader in clients:
            local.load_state_dict(model.state_dict())
            replies.append(train_model(local, loader, context.experiment.training))
        model.load_state_dict(average_states(replies))
        yield model.state_dict()


def iterate_peer_rounds(context):
    """Yields node 0's model after each round. On a regular graph, Metropolis weights are all equal."""
    nodes = make_loaders(context)
    models = [context.make_model() for _ in nodes]
    while True:
        trained = [
            train_model(model, loader, context.experiment.training) for model, loader in zip(models, nodes, strict=True)
        ]
        for node, model in enumerate(models):
            model.load_state_dict(average_states([trained[other] for other in (node, *context.graph[node])]))
        yield models[0].state_dict()
