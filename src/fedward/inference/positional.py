"""Names the arrays of a state that was saved as a list without keys, as Flower's NumPy clients do."""

import re
from collections.abc import Collection

from torch import nn

from fedward.core.errors import FedwardError

_INDEX_KEY = re.compile(r"(?:arr_)?([0-9]{1,9})")


def parse_index(key: str) -> int | None:
    """Return 3 for `3` and `arr_3`, which are the keys that Flower and `np.savez` give a list's items."""
    return int(match[1]) if (match := _INDEX_KEY.fullmatch(key)) else None


def map_indices_to_names(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """Return the model's name for each key, or an empty dict if the keys are not the indices of a list."""
    own = list(model.state_dict())
    indices = {key: index for key in keys if (index := parse_index(key)) is not None}
    if not keys or sorted(indices.values()) != list(range(len(keys))) or set(keys) <= set(own):
        return {}
    parameters = dict(model.named_parameters())
    orders = (
        own,
        [key for key in own if not key.endswith("num_batches_tracked")],
        list(parameters),
        [key for key, parameter in parameters.items() if parameter.requires_grad],
    )
    for order in orders:
        if len(order) == len(keys):
            return {key: order[index] for key, index in indices.items()}
    raise FedwardError(
        f"{len(keys)} unnamed arrays fit neither the model's state_dict(), which has {len(own)}, nor its "
        f"parameters(), of which there are {len(parameters)}; check the model, or save the arrays by name"
    )
