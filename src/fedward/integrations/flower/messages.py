"""Reads clients' messages, and rebuilds them in the uniform structure that Flower's strategies require."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

_logger = logging.getLogger("flwr")


def iterate_replies(messages: Iterable[Message], errors: list[Message]) -> Iterator[tuple[int, Message]]:
    """Yield each node's first reply. Errors go to `errors` and get no verdict, since Flower generates some itself."""
    seen_nodes = set()
    for message in messages:
        node = message.metadata.src_node_id
        if message.has_error():
            errors.append(message)
            _logger.warning("fedward: node %s sent an error: %.500r", node, message.error.reason)
        elif node not in seen_nodes:
            seen_nodes.add(node)
            yield node, message


def get_metrics(message: Message) -> MetricRecord:
    return next(iter(message.content.metric_records.values()), MetricRecord())


def replace_records(message: Message, records: dict[str, Any]) -> Message:
    """Return a copy of `message` with `records` in place of its array and metric records."""
    replaced = copy.copy(message)
    replaced.content = RecordDict({**message.content.config_records, **records})
    return replaced


def rebuild_messages(
    messages: Sequence[Message], metrics: Sequence[dict[str, Any]], arrays: Sequence[ArrayRecord] = ()
) -> list[Message]:
    """Return copies with new records under the most common names. Flower ends the run if two names differ."""
    name_counts = Counter(
        (next(iter(m.content.array_records), "arrays"), next(iter(m.content.metric_records), "metrics"))
        for m in messages
    )
    arrays_name, metrics_name = name_counts.most_common(1)[0][0]
    records: list[dict[str, Any]] = [{metrics_name: MetricRecord(values)} for values in metrics]
    for record, array_record in zip(records, arrays, strict=False):
        record["arrays" if arrays_name == metrics_name else arrays_name] = array_record
    return list(map(replace_records, messages, records))
