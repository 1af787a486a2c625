from guarded_app import task
from torch import nn


class Classifier(nn.Sequential):
    """The Flower example's model. NVFlare rebuilds a model from its class, so it needs a class of its own."""

    def __init__(self):
        super().__init__(*task.build_model())
