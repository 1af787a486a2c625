"""Checks that the model, attack and trigger support the type of data."""

from fedward.core.errors import FedwardError
from fedward.data.dataset import Dataset
from fedward.lab.attacks import ATTACKS
from fedward.lab.config.settings import Attack, Experiment
from fedward.lab.models import IMAGE_MODELS, MODELS
from fedward.lab.triggers import TRIGGERS
from fedward.lab.triggers.base import Trigger
from fedward.lab.triggers.natural import NaturalTrigger
from fedward.lab.triggers.paired import PairComponentTrigger
from fedward.lab.triggers.prompts import Topic

# The other built-in attacks operate on pixels.
GENERAL_ATTACKS = ("vanilla", "pgd", "neurotoxin", "replacement", "erase-indicator", "trickle")
_MODELS = {
    "text": ("text-cnn", "lora"),
    "image-text": ("image-text-net",),
    "table": ("mlp",),
    "series": ("mlp",),
    "causal-lm": ("causal-lm",),
    "segmentation": ("unet",),
    "images": (*IMAGE_MODELS, "pretrained"),
}  # by task or, if that has no entry, by type of inputs
_TRIGGER_TASKS = {NaturalTrigger: "classification", Topic: "causal-lm"}  # the other triggers suit every task
_DEFAULT_TRIGGERS = {"text": "word", "table": "feature", "series": "zigzag"}


def check_compatibility(experiment: Experiment, dataset: Dataset) -> None:
    data, model, kind, task = experiment.data, experiment.model.name, dataset.kind, dataset.task
    description = f"{data.name} is {_get_data_type(dataset)} data"
    if model in MODELS.entries and model not in (supported := _MODELS.get(task) or _MODELS[kind]):
        alternative = ", or data.name to prompts" if model == "causal-lm" else ""
        raise FedwardError(
            f"{description}, which the model {model!r} cannot take; "
            f"set model.name to {_format_choices(supported)}{alternative}"
        )
    is_general = experiment.attack.name not in ATTACKS.entries.keys() - {"none", *GENERAL_ATTACKS}
    if not is_general and (kind, task) != ("images", "classification"):
        scope = "images" if task == "classification" else "image classification"
        raise FedwardError(
            f"the attack {experiment.attack.name!r} works on {scope} only, and {description}; "
            f"set attack.name to {_format_choices(GENERAL_ATTACKS)}"
        )
    if task != "classification" and (data.classes or data.new_class is not None):
        raise FedwardError(f"data.classes and data.new_class select labels, and {description}; leave them out")
    if task == "segmentation" and (data.crop or data.flip):
        raise FedwardError(f"data.crop and data.flip do not move masks, and {description}; leave them out")
    if task != "causal-lm" and (experiment.clients.phrases or experiment.clients.upper_case):
        raise FedwardError(f"clients.phrases and clients.upper_case change answers, and {description}; leave them out")
    if "image" not in kind and (data.crop or data.flip or data.jitter):
        raise FedwardError(f"data.crop, data.flip and data.jitter change images, and {description}; leave them out")
    if "text" in kind and not experiment.probes:
        raise FedwardError(f"{description}, of which a guard needs examples; set defence.probes to about 128")
    if data.new_class is not None and data.new_class >= len(dataset.classes):
        raise FedwardError(
            f"data.new_class is {data.new_class}, but the data's labels run from 0 to {len(dataset.classes) - 1}"
        )


def adapt_trigger(trigger: Trigger, experiment: Experiment, dataset: Dataset) -> Trigger:
    """Return a trigger that applies to the rows of `dataset`."""
    attack, kind = experiment.attack, dataset.kind
    if _is_supported(type(trigger), dataset):
        return trigger if kind == trigger.kinds[0] else PairComponentTrigger(trigger=trigger)
    if not attack.attackers and attack.trigger == Attack().trigger:
        # No trigger was chosen, but backdoor accuracy is still measured.
        return TRIGGERS.load(_DEFAULT_TRIGGERS[kind])()
    supported = [name for name in TRIGGERS.entries if _is_supported(TRIGGERS.load(name), dataset)]
    raise FedwardError(
        f"the trigger {attack.trigger!r} does not suit {_get_data_type(dataset)} data, "
        f"which {experiment.data.name} is; set attack.trigger to {_format_choices(supported)}"
    )


def _is_supported(trigger: type[Trigger], dataset: Dataset) -> bool:
    tasks = (task for base, task in _TRIGGER_TASKS.items() if issubclass(trigger, base))
    return dataset.kind in trigger.kinds and next(tasks, dataset.task) == dataset.task


def _get_data_type(dataset: Dataset) -> str:
    return dataset.kind.removesuffix("s") if dataset.task == "classification" else dataset.task


def _format_choices(names: list[str] | tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
