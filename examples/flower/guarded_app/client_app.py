"""An ordinary Flower client. One partition is the attacker."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from guarded_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    partition = context.node_config["partition-id"]
    is_attacker = partition == context.run_config["attacker"]
    torch.manual_seed(1000 * message.content["config"]["server-round"] + partition)
    model, (x, y) = task.build_model(), task.load_examples(partition)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loss = task.train_model(model, x, y, epochs=4 if is_attacker else 1, poison=is_attacker)
    # The attacker also overstates its data, to outweigh the others.
    metrics = MetricRecord({"train-loss": loss, "num-examples": len(y) * (10 if is_attacker else 1)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)
