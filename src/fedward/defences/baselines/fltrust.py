"""FLTrust (Cao et al., NDSS 2021)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedward.core.errors import FedwardError
from fedward.core.records import ClientId, State, Verdict
from fedward.defences.base import Defence, Round
from fedward.defences.baselines import Replies, Weights
from fedward.inference.inputs import Inputs, count_rows, select_rows
from fedward.inference.runner import ModelRunner, to_class_logits

Labels = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(lambda x: x.tolist() if hasattr(x, "tolist") else x)]


class FLTrust(Defence):
    """Weights each update by its cosine with the server's update on the probes, and rescales it to that norm."""

    name = "fltrust"
    needs_class_logits = True

    labels: Labels | None = None  # one per probe; by default, the broadcast model's predictions
    lr: PositiveFloat = 0.02  # the learning rate of the server's own update
    epochs: PositiveInt = 5  # over the probes, in each round
    batch_size: int = Field(default=64, ge=4)  # for the server's own update

    def check(self, subject: ModelRunner, inputs: Inputs) -> None:
        if inputs.probes is None:
            raise FedwardError("fltrust trains on a root dataset: pass probes=")
        if self.labels is not None and len(self.labels) != count_rows(inputs.probes):
            raise FedwardError(f"fltrust got {len(self.labels)} labels for {count_rows(inputs.probes)} probes")
        if self.labels is not None and max(self.labels) >= subject.classes:
            raise FedwardError(f"fltrust's labels must be below {subject.classes}, got {max(self.labels)}")

    def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> Iterator[Verdict]:
        server_state = self._train_on_probes(round)
        round.cache.update({"server norm": round.norm(server_state), "trust": {}})
        for client, reply in round.replies.items():
            updates = replace(round, replies={0: reply, 1: server_state}).updates()
            cosine = F.cosine_similarity(updates[0], updates[1], 0, eps=1e-30).item()
            round.cache["trust"][client] = cosine
            reason = f"its update has a cosine similarity of {cosine:.2f} to the server's"
            yield Verdict(client, cosine > 0, reason, -cosine, 0.0)

    def transform(self, round: Round, accepted: Replies, weights: Weights) -> tuple[Replies, Weights]:
        norm = round.cache["server norm"]
        rescaled = {client: round.scale_update(reply, norm / round.norm(reply)) for client, reply in accepted.items()}
        return rescaled, {client: round.cache["trust"][client] for client in accepted}

    def _train_on_probes(self, round: Round) -> State:
        probes, keys = round.inputs.probes, round.layout.trainable
        assert probes is not None
        model = round.subject.build(round.reference, trainable=keys)
        labels = to_class_logits(model.predict(probes)).argmax(1)
        labels = labels if self.labels is None else labels.new_tensor(self.labels)
        optimiser, rng = (
            torch.optim.SGD(model.get_tensors(keys).values(), self.lr, momentum=0.9),
            round.generator("root"),
        )
        model.module.train()
        for _ in range(self.epochs):
            order = torch.randperm(len(labels), generator=rng)
            for rows in order.tensor_split(math.ceil(len(labels) / self.batch_size)):
                optimiser.zero_grad()
                F.cross_entropy(to_class_logits(model(select_rows(probes, rows))), labels[rows]).backward()
                optimiser.step()
        return {**round.reference, **{key: weight.detach() for key, weight in model.get_tensors(keys).items()}}
