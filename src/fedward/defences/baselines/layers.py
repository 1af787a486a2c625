"""Locates layers by type and execution order, independently of their names."""

from torch import Tensor, nn

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.records import State
from fedward.defences.base import Defence, Round
from fedward.inference.inputs import Inputs
from fedward.inference.runner import ModelRunner


def list_layers(runner: ModelRunner, inputs: Inputs) -> dict[str, nn.Module]:
    """Return the model's modules by name, in execution order; in declaration order if `inputs` has no sample."""
    model = runner.build({})
    layers = dict(model.module.named_modules())
    calls: list[nn.Module] = []
    if (sample := inputs.sample()) is not None:
        for layer in layers.values():
            layer.register_forward_hook(lambda module, *_: calls.append(module))
        model.predict(sample)
    last_call = {layer: index for index, layer in enumerate(calls)}
    return dict(sorted(layers.items(), key=lambda item: last_call.get(item[1], -1)))


def get_weight_matrix(layer: nn.Module) -> Tensor | None:
    """Return a linear or convolutional layer's weight, with one row per output, or None for another layer."""
    weight = getattr(layer, "weight", None)
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm) or getattr(layer, "transposed", False):
        return None
    return weight if isinstance(weight, Tensor) and weight.ndim > 1 else None


class OutputLayerDefence(Defence):
    """The base class of defences that read the output layer's parameters."""

    layer: str | None = None  # the output layer's name; by default, the last layer with one row of weights per label

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        self._find_layer(subject, inputs)

    def prepare(self, round: Round) -> State:
        self._get_output_keys(round)  # raises before any client trains
        return round.reference

    def _find_layer(self, runner: ModelRunner, inputs: Inputs) -> str:
        weights = {name: get_weight_matrix(layer) for name, layer in list_layers(runner, inputs).items()}
        row_counts = {name: len(weight) for name, weight in weights.items() if weight is not None}
        if self.layer in row_counts:
            return self.layer
        if self.layer is not None:
            suggestion = format_suggestion(self.layer, row_counts)
            raise FedwardError(f"the model has no linear or convolutional layer {self.layer!r}; {suggestion}")
        if candidates := [name for name, count in row_counts.items() if runner.labels in (None, count)]:
            return candidates[-1]
        raise FedwardError("found no output layer with a row of weights for each label; name one with layer=")

    def _get_output_keys(self, round: Round) -> list[str]:
        if "output layer" not in round.cache:
            round.cache["output layer"] = self._find_layer(round.subject, round.inputs)
        name, model = round.cache["output layer"], round.subject.model
        # Compare by identity, since a tied weight's key may be that of another layer.
        parameters, state = set(model.get_submodule(name).parameters()), model.state_dict(keep_vars=True)
        if keys := [key for key in round.layout.parameters if state[key] in parameters]:
            return keys
        raise FedwardError(f"{self.name} reads output layer {name!r}, which was not broadcast; add it or set layer=")
