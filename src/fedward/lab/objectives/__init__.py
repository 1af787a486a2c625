"""For each task: the training loss, the main-task metric, and the outputs that a backdoor forces."""

from fedward.data.dataset import Dataset
from fedward.lab.config.settings import Attack
from fedward.lab.objectives.base import Objective
from fedward.lab.objectives.causal_lm import CausalLanguageObjective
from fedward.lab.objectives.regression import RegressionObjective
from fedward.lab.objectives.segmentation import SegmentationObjective

_OBJECTIVES: dict[str, type[Objective]] = {
    "classification": Objective,
    "segmentation": SegmentationObjective,
    "regression": RegressionObjective,
    "causal-lm": CausalLanguageObjective,
}


def build_objective(dataset: Dataset, attack: Attack) -> Objective:
    return _OBJECTIVES[dataset.task](dataset, attack)
