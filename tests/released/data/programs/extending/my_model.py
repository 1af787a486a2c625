"""fedward run tiny --set model.name=my_model:Strided --set model.width=12"""

from torch import nn


class Strided(nn.Module):
    """Two strided convolutions, and a third that classifies."""

    def __init__(self, input_shape, classes, width=8):
        super().__init__()
        channels, rows, columns = input_shape
        self.first = nn.Conv2d(channels, width, 4, stride=2, padding=1)
        self.second = nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)
        self.head = nn.Conv2d(2 * width, classes, (rows // 4, columns // 4))

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu()).flatten(1)
