"""Tasks: what a model's outputs are, and how the target of a backdoor is described."""

from fedward.core.errors import FedwardError
from fedward.core.registry import Entry, Registry
from fedward.tasks.base import Task, Trial
from fedward.tasks.unknown import UnknownTask

TaskChoice = str | type[Task] | None

# In the order of inference: the first task that matches a model is used.
_ENTRIES = {
    "causal-lm": ("causal_lm:CausalLanguageModel", "next-token logits of shape (inputs, positions, vocabulary)"),
    "embedding": ("embedding:Embedding", "an encoder's embeddings, or two towers' embeddings or similarities"),
    "token-classification": ("token_classification:TokenClassification", "logits of shape (inputs, tokens, classes)"),
    "regression": ("regression:Regression", "real values of any shape, such as forecasts"),
    "classification": ("classification:Classification", "class logits or probabilities of shape (inputs, labels)"),
    "segmentation": ("segmentation:Segmentation", "logits of shape (inputs, classes, height, width), or in 3-D"),
}
TASKS = Registry("task", {name: Entry(f"{__name__}.{path}", text) for name, (path, text) in _ENTRIES.items()})


def load_task(choice: str | type[Task]) -> type[Task]:
    """Return the class for a `task=` argument."""
    task_type = TASKS.load(choice) if isinstance(choice, str) else choice
    if not (isinstance(task_type, type) and issubclass(task_type, Task)):
        raise FedwardError(f"task must be one of {', '.join(TASKS.entries)}, or a subclass of Task; got {choice!r}")
    return task_type


def infer_task(trial: Trial) -> type[Task]:
    """Return the first built-in task that matches the model and its output."""
    return next((task for task in map(TASKS.load, TASKS.entries) if task.matches_model(trial)), UnknownTask)
