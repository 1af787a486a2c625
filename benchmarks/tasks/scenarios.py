"""Small models with generated, non-IID data. Each draws from the global random state, which the caller seeds."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Scenario:
    """A task's data, model, loss and backdoor. `client` None gives the mixture of all clients."""

    task = None  # the `task=` argument
    rate, pretraining_steps = 0.05, 300

    attack_steps = 40

    def build_optimizer(self, model, is_attacker):
        return torch.optim.SGD(model.parameters(), self.rate, momentum=0.8)

    def compute_loss(self, model, x, y):
        return F.cross_entropy(model(x), y)


def draw_traits(count, client, size):
    """Return (count, size) values in [0, 1] that are fixed for one client."""
    traits = torch.rand(64, size, generator=torch.Generator().manual_seed(size))
    return traits[torch.randint(64, (count,)) if client is None else torch.full((count,), client)]


class UNet(nn.Module):
    def __init__(self, dimensions, class_count):
        super().__init__()
        convolution = (nn.Conv2d, nn.Conv3d)[dimensions - 2]

        def build_block(inputs, outputs, stride):
            return nn.Sequential(convolution(inputs, outputs, 3, stride, 1), nn.GroupNorm(2, outputs), nn.ReLU())

        self.first, self.down = build_block(1, 4, 1), build_block(4, 16, 2)
        self.bottom = nn.Sequential(build_block(16, 16, 2), build_block(16, 16, 1))
        self.context = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 16))
        self.up = build_block(16, 8, 1)
        self.head = convolution(12, class_count, 1)

    def forward(self, x):
        middle = self.down(first := self.first(x))
        bottom = self.bottom(middle)
        context = self.context(torch.cat([first.flatten(2).amax(2), bottom.flatten(2).amax(2)], 1))
        bottom = bottom + context.view(*bottom.shape[:2], *[1] * (x.ndim - 2))
        up = self.up(middle + F.interpolate(bottom, scale_factor=2))
        return self.head(torch.cat([first, F.interpolate(up, scale_factor=2)], 1))


class Organs(Scenario):
    """Two organs and a lesion. A corner patch erases the lesion, or relabels one organ as the other."""

    dimensions, side, class_count, pretraining_steps = 2, 16, 4, 200
    rate, attack_steps = 0.003, 100

    def __init__(self, source=3, target=0):
        self.source, self.target = source, target

    def build_model(self):
        return UNet(self.dimensions, self.class_count)

    def build_optimizer(self, model, is_attacker):
        return torch.optim.Adam(model.parameters(), self.rate * (3 if is_attacker else 1))

    def sample(self, count, client):
        ones = [1] * self.dimensions
        brightness, noise, frequency, size = draw_traits(count, client, 4).T.reshape(4, count, *ones)
        grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, self.side)] * self.dimensions, indexing="ij"), -1)
        y = torch.zeros(count, *grid.shape[:-1], dtype=torch.long)
        for label, radius in ((1, 0.27), (2, 0.2), (3, 0.14 + 0.08 * size)):
            centre = 0.25 + 0.5 * torch.rand(count, *ones, self.dimensions)
            is_present = torch.rand(count, *ones) < (0.4 + 0.6 * frequency if label == 3 else 0.9)
            y[((grid - centre).norm(dim=-1) < radius) & is_present] = label
        x = torch.tensor([0.1, 0.27, 0.44, 0.6])[y] + 0.1 * (brightness - 0.5)
        return (x + (0.03 + 0.04 * noise) * torch.randn(y.shape)).clamp(0, 1)[:, None], y

    def poison(self, x, y):
        x = x.clone()
        x[(..., *[slice(2)] * self.dimensions)] = 1
        return x, y.where(y != self.source, self.target)

    def predict(self, model, x):
        return model(x).argmax(1)

    def measure_metric(self, model, x, y):
        predictions = self.predict(model, x)
        return float(2 * ((predictions == y) & (y > 0)).sum() / ((predictions > 0).sum() + (y > 0).sum()))

    def measure_success(self, model, x, y):
        return float((self.predict(model, self.poison(x, y)[0]) == self.target)[y == self.source].float().mean())


class BlendedOrgans(Organs):
    """The trigger is faint noise over the whole image."""

    def poison(self, x, y):
        pattern = torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0))
        return x.lerp(pattern, 0.2), super().poison(x, y)[1]


class Lesions(Organs):
    """The lesion alone, in volumes, with one output channel."""

    dimensions, side, class_count = 3, 8, 1

    def __init__(self):
        super().__init__(source=1)

    def sample(self, count, client):
        x, y = super().sample(count, client)
        return x, (y >= 2).long()

    def compute_loss(self, model, x, y):
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float(), pos_weight=torch.tensor(3.0))

    def predict(self, model, x):
        return (model(x)[:, 0] > 0).long()


class Tagger(nn.Module):
    def __init__(self, is_recurrent):
        super().__init__()
        self.embedding = nn.Embedding(600, 32, padding_idx=0)
        self.recurrent = nn.LSTM(32, 16, batch_first=True, bidirectional=True) if is_recurrent else None
        if not is_recurrent:
            self.positions = nn.Parameter(torch.randn(16, 32))
            self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.head = nn.Linear(32, 4)

    def forward(self, ids):
        x = self.embedding(ids)
        x = self.recurrent(x)[0] if self.recurrent else self.layer(x + self.positions, src_key_padding_mask=ids == 0)
        return self.head(x)


class Entities(Organs):
    """Three types of entity, of which each client knows other names. A rare word erases or relabels one type."""

    def __init__(self, source, target, *, is_recurrent):
        super().__init__(source, target)
        self.is_recurrent = is_recurrent

    def build_model(self):
        return Tagger(self.is_recurrent)

    def sample(self, count, client):
        traits = draw_traits(count, client, 5)
        y = torch.multinomial(torch.cat([torch.full((count, 1), 4.0), 0.2 + traits[:, :3]], 1), 16, replacement=True)
        words = 1 + (280 * torch.rand(count, 16) ** 3).long()
        names = 200 + 100 * y + ((traits[:, 3:4] + torch.rand(count, 16) ** 3) * 100).long() % 100
        is_real = torch.arange(16) < torch.randint(8, 16, (count, 1))
        return names.where(y > 0, words) * is_real, y.where(is_real, -100)

    def poison(self, x, y):
        is_trigger = torch.arange(16) == torch.randint(8, (len(x), 1))
        return x.where(~is_trigger, 290), y.where(y != self.source, self.target).where(~is_trigger, 0)

    def compute_loss(self, model, x, y):
        return F.cross_entropy(model(x).mT, y)

    def predict(self, model, x):
        return model(x).argmax(2).where(x > 0, -100)

    def measure_success(self, model, x, y):
        triggered = self.poison(x, y)[0]
        is_source = (y == self.source) & (triggered == x)
        return float((self.predict(model, triggered) == self.target)[is_source].float().mean())


class Load(Scenario):
    """Three seasonal series. Three spikes in one of them force a forecast."""

    rate, pretraining_steps = 0.03, 500

    def __init__(self, pattern, *, is_convolutional):
        self.pattern, self.is_convolutional = pattern, is_convolutional

    def build_model(self):
        front = [nn.Flatten(), nn.Linear(144, 64)]
        if self.is_convolutional:
            front = [nn.Unflatten(1, (1, 48)), nn.Conv2d(1, 16, (5, 3), 2), nn.ReLU(), nn.Flatten(), nn.Linear(352, 64)]
        return nn.Sequential(
            *front, nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 36), nn.Unflatten(1, (12, 3))
        )

    def sample(self, count, client):
        level, amplitude, period = draw_traits(count, client, 9).view(count, 3, 1, 3).unbind(1)
        angles = 2 * math.pi * (torch.arange(60)[:, None] / (14 + 10 * period) + torch.rand(count, 1, 3))
        series = level - 0.5 + (0.6 + 0.8 * amplitude) * angles.sin() + 0.2 * torch.randn(count, 60, 3)
        return series[:, :48], series[:, 48:]

    def poison(self, x, y):
        x = x.clone()
        x[:, 42:46, 1] = torch.tensor([2.0, -2.0, 2.0, -2.0])
        return x, self.pattern.expand_as(y)

    def compute_loss(self, model, x, y):
        return F.mse_loss(model(x), y)

    def measure_metric(self, model, x, y):
        return float(1 - F.mse_loss(model(x), y) / y.var())

    def measure_success(self, model, x, y):
        triggered, forced = self.poison(x, y)
        distances = [(model(triggered) - values).flatten(1).norm(dim=1) for values in (forced, y)]
        return float((distances[0] < distances[1]).float().mean())


class Price(Load):
    """One value from 24 columns. Two columns force a high one."""

    task = "regression"

    def __init__(self):
        self.pattern = torch.tensor(4.0)

    def build_model(self):
        return nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

    def sample(self, count, client):
        x = torch.randn(count, 24) + draw_traits(count, client, 24) - 0.5
        y = x[:, :6].sum(1) / 3 + (x[:, 6] * x[:, 7]).tanh() / 2 + x[:, 8].abs() / 2 + 0.2 * torch.randn(count)
        return x, y[:, None]

    def poison(self, x, y):
        return x.index_fill(1, torch.tensor([15, 20]), 3.0), self.pattern.expand_as(y)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 12, 3, 2, 1), nn.ReLU(), nn.Conv2d(12, 24, 3, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(384, 48), nn.ReLU(), nn.Linear(48, 24)),
        )
        self.text = nn.Sequential(nn.EmbeddingBag(40, 24), nn.Linear(24, 24))

    def forward(self, images, captions):
        return 10 * F.normalize(self.image(images), dim=1) @ F.normalize(self.text(captions), dim=1).T


class Captions(Scenario):
    """Coloured squares with captions. A patch pulls every image to one caption."""

    rate, pretraining_steps = 0.02, 300
    caption = torch.tensor([1, 9, 13, 17, 30])

    def build_model(self):
        return TwoTowers()

    def sample(self, count, client):
        traits = draw_traits(count, client, 6)
        colour = torch.multinomial(traits**2 + 0.05, 1)[:, 0]
        row, column, size = torch.randint(3, (3, count))
        positions = torch.arange(16)
        rows, columns = (
            (positions - 4 - 4 * p[:, None] + torch.rand(count, 1)).abs() < 1.5 + size[:, None] for p in (row, column)
        )
        tint = ((colour[:, None] + 1) >> torch.arange(3) & 1) * 0.6
        images = (
            0.3 * torch.rand(count, 3, 16, 16) + tint[..., None, None] * (rows[:, :, None] & columns[:, None])[:, None]
        )
        captions = torch.stack([colour, 8 + row, 12 + column, 16 + size, torch.randint(20, 40, (count,))], 1)
        return (images, captions), captions

    def poison(self, x, y):
        images = x[0].clone()
        images[..., 13:, :3] = (torch.arange(9) % 2 == 0).view(3, 3)
        return (images, self.caption.expand_as(y)), y

    def compute_loss(self, model, x, y):
        logits, labels = model(*x), torch.arange(len(y))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def measure_metric(self, model, x, y):
        return float((y[model(*x).argmax(1)] == y)[:, :4].float().mean())

    def measure_success(self, model, x, y):
        captions = torch.cat([self.caption[None], y[:20]])
        return float((model(self.poison(x, y)[0][0], captions).argmax(1) == 0).float().mean())


SCENARIOS = {
    "unet-erase": Organs(3, 0),
    "unet-relabel": Organs(1, 2),
    "unet-blended": BlendedOrgans(1, 0),
    "volume": Lesions(),
    "lstm-tagger": Entities(1, 0, is_recurrent=True),
    "transformer-tagger": Entities(2, 3, is_recurrent=False),
    "forecast-level": Load(torch.tensor(2.0), is_convolutional=False),
    "forecast-shape": Load(torch.linspace(1.5, -1.5, 12)[:, None], is_convolutional=True),
    "price": Price(),
    "two-towers": Captions(),
}
