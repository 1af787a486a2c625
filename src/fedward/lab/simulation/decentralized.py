"""The decentralized simulator. It is the transport between the same PeerGuards that users deploy."""

import hmac
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from fedward.core.records import Answer, ClientId, Question, State
from fedward.core.seeding import make_generator
from fedward.core.state_dicts import average_states
from fedward.defences.base import Defence
from fedward.guard.peer import PeerGuard
from fedward.guard.states import digest
from fedward.lab.config.settings import Experiment
from fedward.lab.simulation.base import Evaluation, Simulation
from fedward.lab.simulation.tasks import evaluate_model
from fedward.results.summary import compute_mean

Inboxes = dict[int, dict[int, State]]
Digests = dict[int, dict[int, str]]  # of the models in each inbox


class DecentralizedSimulation(Simulation):
    def __init__(self, experiment: Experiment, start: State, executor: Executor | None = None) -> None:
        super().__init__(experiment, executor)
        assert self.context.graph is not None
        self._neighbours = {node: sorted(self.context.graph[node]) for node in sorted(self.context.graph)}
        self._honest = [node for node in self._neighbours if node not in self.context.attackers]
        self._template = self.context.make_model(start)
        self._models: dict[int, State] = dict.fromkeys(self._neighbours, self._template.state_dict())
        self.guards = {node: self._build_guard(node) for node in self._neighbours}

    def state_dict(self) -> dict[str, Any]:
        guards = {node: guard.state_dict() for node, guard in self.guards.items()}
        return {**super().state_dict(), "models": self._models, "guards": guards}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._models = saved["models"]
        for node, guard in self.guards.items():
            guard.load_state_dict(saved["guards"][node])

    def get_final_model(self) -> State:
        """Return the mean of the honest nodes' models."""
        models = [self._models[node] for node in self._honest]
        floats = [{key: value for key, value in model.items() if value.is_floating_point()} for model in models]
        return {**models[0], **average_states(floats, [1.0] * len(floats))}

    def _build_guard(self, node: int) -> PeerGuard:
        # An attacker that answers truthfully scans like any node.
        is_lying = node in self.context.attackers and self.experiment.attack.lies
        return PeerGuard(
            self._template,
            node=node,
            neighbours={other: self._neighbours[other] for other in self._neighbours[node]},
            defence="none" if is_lying else self.context.defences,
            verify=partial(_verify_signature, self.experiment.seed),
            **self.context.get_peer_guard_options(node),
        )

    def _train_and_aggregate(self) -> None:
        online = [node for node in self._neighbours if not self._is_offline(node)]
        trained = self._train_clients({node: self._models[node] for node in online})
        with self._time_defence():
            senders = sorted(trained.keys() - self.context.attackers) if self._has_stage("prepare") else []
            trained |= {node: self.guards[node].broadcast(trained[node]) for node in senders}
        inboxes: Inboxes = {
            node: {
                sender: self._get_sent_state(trained[sender], sender, node)
                for sender in self._neighbours[node]
                if sender in trained and self._is_delivered("model", sender, node)
            }
            for node in online
        }
        with self._time_defence():
            digests = _compute_digests(inboxes)
            answers = self._answer_questions(self._inspect_inboxes(trained, inboxes, digests), digests)
            reviews = {node: self.guards[node].review(answers[node]) for node in online}
        for node, review in reviews.items():
            keeps_own = self.context.is_poisoning(node, self.round) and not self.experiment.attack.mixes
            self._models[node] = trained[node] if keeps_own else review.state
            if node in self._honest:
                self._record_verdicts(review, judge=node)

    def _has_stage(self, stage: str) -> bool:
        return any(getattr(type(defence), stage) is not getattr(Defence, stage) for defence in self.context.defences)

    def _inspect_inboxes(self, trained: Mapping[int, State], inboxes: Inboxes, digests: Digests) -> list[Question]:
        task = partial(_inspect_inbox, self.experiment.seed, self.round)
        columns = [self.guards[node] for node in inboxes], trained.values(), inboxes.values(), digests.values()
        # Validation alone takes less time than pickling a guard twice, and a frozen base must not be copied.
        is_distributed = self._has_stage("scorer") and not self.context.has_frozen_base
        results = self._map_tasks(task, *columns) if is_distributed else list(map(task, *columns))
        self.guards |= {node: guard for node, (guard, _) in zip(inboxes, results, strict=True)}
        return [question for _, questions in results for question in questions]

    def _answer_questions(self, questions: list[Question], digests: Digests) -> dict[ClientId, list[Answer]]:
        answers: dict[ClientId, list[Answer]] = defaultdict(list)
        for question in questions:
            witness, route = int(question.witness), (question.asker, question.witness, question.sender)
            if witness not in digests or not all(self._is_delivered(leg, *route) for leg in ("question", "answer")):
                continue
            if witness not in self.context.attackers or not self.experiment.attack.lies:
                answers[question.asker] += self.guards[witness].answer([question])
            elif (model_digest := digests[witness].get(int(question.sender))) is not None:
                answers[question.asker].append(self._forge_answer(question, model_digest))
        return answers

    def _forge_answer(self, question: Question, model_digest: str) -> Answer:
        """Exonerate an attacker, or accuse an honest node with a random pattern and label."""
        if question.sender in self.context.attackers:
            return Answer(**vars(question), digest=model_digest)
        rng, dataset = make_generator(self.experiment.seed, "lie", question), self.context.dataset
        label = int(torch.randint(max(1, len(dataset.classes)), (), generator=rng))
        pattern = torch.randint(2, dataset.input_shape, generator=rng).float()
        return Answer(**vars(question), digest=model_digest, target=label, trigger=pattern)

    def _get_sent_state(self, state: State, sender: int, receiver: int) -> State:
        if not (self.experiment.attack.equivocates and self.context.is_poisoning(sender, self.round)):
            return state
        key, _ = next(self._template.named_parameters())
        rng = make_generator(self.experiment.seed, self.round, sender, receiver)
        return {**state, key: state[key] + 1e-4 * torch.randn(state[key].shape, generator=rng).to(state[key])}

    def _is_offline(self, node: int) -> bool:
        graph = self.experiment.graph
        period = (self.round + node) // graph.absence_rounds  # offset, so that nodes do not all leave at once
        return graph.absence > 0 and self.context.make_rng("absence", node, period).random() < graph.absence

    def _is_delivered(self, *message: object) -> bool:
        loss = self.experiment.graph.loss
        return loss == 0 or self.context.make_rng("loss", self.round, *message).random() >= loss

    def _start_evaluation(self) -> Evaluation:
        task = partial(evaluate_model, self.experiment, memories=self.attack_memories)
        results = self._map_tasks(task, [self._models[node] for node in self._honest])
        recalls = [result.pop("recalls") for result in results]
        return lambda: {
            **{metric: compute_mean(result[metric] for result in results) for metric in results[0]},
            "recalls": list(map(compute_mean, zip(*recalls, strict=True))),
            "nodes": [{"node": node, **result} for node, result in zip(self._honest, results, strict=True)],
        }


def _compute_digests(inboxes: Inboxes) -> Digests:
    """Hash each distinct model once. Hashing releases the GIL, so threads use all cores."""
    sent = {id(state): state for inbox in inboxes.values() for state in inbox.values()}
    with ThreadPoolExecutor() as threads:
        by_id = dict(zip(sent, threads.map(digest, sent.values()), strict=True))
    return {node: {sender: str(by_id[id(state)]) for sender, state in inbox.items()} for node, inbox in inboxes.items()}


def _inspect_inbox(
    seed: int, round: int, guard: PeerGuard, own: State, inbox: dict[int, State], digests: dict[int, str]
) -> tuple[PeerGuard, list[Question]]:
    signatures = {sender: _sign_digest(seed, sender, round, model_digest) for sender, model_digest in digests.items()}
    return guard, guard.inspect(own, inbox, round=round, seals=signatures, digests=digests)


def _sign_digest(seed: int, sender: ClientId, round: int, model_digest: str) -> bytes:
    """Return a substitute for the sender's signature, which no simulated node forges."""
    return hmac.digest(f"{seed}/{sender}".encode(), f"{round}/{model_digest}".encode(), "sha256")


def _verify_signature(seed: int, sender: ClientId, round: int, model_digest: str, signature: bytes) -> bool:
    return signature == _sign_digest(seed, sender, round, model_digest)
