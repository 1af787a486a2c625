"""A Flower grid whose nodes are functions in this process."""

from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict


class LocalGrid:
    """`nodes` maps each node id to a function from a message to the content of its reply."""

    def __init__(self, nodes):
        self.nodes, self._replies = nodes, []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(message.metadata.dst_node_id)
        self._replies = [
            Message(self.nodes[message.metadata.dst_node_id](message), reply_to=message) for message in messages
        ]
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        return self._replies


def read_state(message):
    return message.content["arrays"].to_torch_state_dict()


def build_content(state, metrics=None):
    metrics = {"num-examples": 10, "train_loss": 1.0, "norm_bit": 1} | (metrics or {})
    return RecordDict({"arrays": ArrayRecord(dict(state)), "metrics": MetricRecord(metrics)})


def reply_with_error(message):
    return Error(2, "out of memory\nINFO: forged")
