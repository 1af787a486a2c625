"""The guard of one node in decentralized learning."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedward.core.errors import FedwardError
from fedward.core.records import Answer, ClientId, Question, Review, State, Verdict
from fedward.core.state_dicts import average_states
from fedward.defences import DEFAULT_PEER_DEFENCE, PEER_DEFENCES
from fedward.defences.base import Defence, Round
from fedward.guard.base import BaseGuard, Eviction
from fedward.guard.chain import DefenceChoice, resolve_defences
from fedward.guard.messages import is_valid_answer, select_messages
from fedward.guard.neighbourhood import find_witnesses
from fedward.guard.origin import OriginCheck
from fedward.guard.review import ReviewState, Weights, validate_id, validate_replies
from fedward.guard.transaction import atomic
from fedward.guard.validation import ReplyValidator
from fedward.guard.weights import compute_metropolis_weight
from fedward.inference.inputs import Inputs
from fedward.inference.layout import Layout
from fedward.inference.runner import Forward
from fedward.modalities.tokens import Tokens
from fedward.tasks import TaskChoice

Verify = Callable[[ClientId, int, str, bytes], bool]


@dataclass(frozen=True)
class _Inspection:
    number: int
    review: ReviewState
    signatures: Mapping[ClientId, bytes]
    questions: list[Question]


class PeerGuard(BaseGuard):
    """Reviews the models of a node's neighbours, and mixes those that it accepts with its own.

    It does no I/O. A round has three calls: `inspect` the models and send out the questions,
    `answer` the questions of others, and `review` with the answers that came in time.

    Args:
        model: As for `Guard`.
        node: This node's id.
        neighbours: For each neighbour, its own neighbours. A whole graph as a dict, or a NetworkX
            graph, is accepted too.
        probes: About 200 of the node's own inputs.
        labels: Their class indices. By default, what the node's own model predicts.
        verify: `verify(sender, round, digest, seal)` checks a sender's signature on a model's digest.
            With it, a sender that sends different models to different nodes is evicted.

    The other arguments are those of `Guard`.
    """

    _type_name = "PeerGuard"

    def __init__(
        self,
        model: nn.Module,
        *,
        node: ClientId,
        neighbours: Any,
        probes: Any = None,
        labels: Any = None,
        input_shape: Sequence[int] | None = None,
        input_range: tuple[float, float] | None = None,
        defence: DefenceChoice = DEFAULT_PEER_DEFENCE,
        task: TaskChoice = None,
        forward: Forward | None = None,
        verify: Verify | None = None,
        observe_only: bool = False,
        eviction: Eviction = "automatic",
        log: str | Path | None = None,
        seed: int | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.node = validate_id(node)
        self._witnesses = find_witnesses(self.node, neighbours)
        self._verify = verify
        self._inspection: _Inspection | None = None  # retained after the review, to answer late questions
        self._scores: dict[ClientId, Any] = {}  # of that inspection, by the querying defence
        defences = resolve_defences(defence, PEER_DEFENCES)
        querying = [index for index, each in enumerate(defences) if type(each).suspects is not Defence.suspects]
        if len(querying) > 1:
            raise FedwardError("only one defence of a chain can query other nodes; leave the others out")
        self._querying_index = querying[0] if querying else 0
        super().__init__(
            model,
            defences,
            partial(Inputs.describe, probes, labels, input_shape, input_range),
            task=task,
            forward=forward,
            seed=seed,
            observe_only=observe_only,
            eviction=eviction,
            log=log,
            executor=executor,
            node=self.node,
        )
        with self._isolate("set-up"):
            self._tokens = Tokens.find(self._runner, self._inputs)

    @atomic
    def broadcast(self, state: State) -> dict[str, Tensor]:
        """Return the node's trained state as it should be sent and kept. Only `badfl` alters it."""
        with self._isolate("broadcast"):
            layout = Layout.from_state(self._runner.model, state)
            return layout.to_external(self._prepare_broadcast(layout))

    @atomic
    def inspect(
        self,
        own: State,
        received: Mapping[Any, Any],
        *,
        round: int | None = None,
        seals: Mapping[Any, bytes] | None = None,
        digests: Mapping[Any, str] | None = None,
    ) -> list[Question]:
        """Scan the neighbours' models, and return the questions to send, each to its `witness`.

        Args:
            own: This node's trained state.
            received: The received state dicts, or lists of arrays in the order of `own`, by sender.
            round: The group's round number, if this node has missed some rounds.
            seals: Each sender's signature on its model's digest, to forward in answers.
            digests: Digests that the caller computed from the received models, so that none is hashed twice.
        """
        if round is not None and not isinstance(round, Integral):
            raise FedwardError(f"round must be an int, got {round!r}")
        number = self._round + 1 if round is None else int(round)
        if number <= self._round:
            raise FedwardError(f"round {number} is over; this node has reviewed round {self._round}")
        with self._isolate("inspect"):
            review = self._validate_models(Layout.from_state(self._runner.model, own), received, digests or {})
            defence, context = self._make_query_round(number, review, review.accepted_replies)
            self._scores = self._score_replies(defence, context)
            questions = [
                Question(self.node, witness, sender, number)
                for sender in defence.suspects(context, self._scores)
                for witness in self._witnesses[sender]
                if witness not in self._evicted
            ]
        self._inspection = _Inspection(number, review, dict(seals or {}), questions)
        return list(questions)

    @atomic
    def answer(self, questions: Iterable[Question]) -> list[Answer]:
        """Return the answers to send, each to its `asker`. A question that this node cannot answer gets none.

        The node answers about the last round that it inspected, even after its review.
        """
        questions = select_messages(questions, Question, "questions")
        if (inspection := self._inspection) is None:
            return []
        return [
            self._answer_question(inspection, question)
            for question in questions
            if (question.witness, question.round) == (self.node, inspection.number)
            and question.sender in inspection.review.valid_replies
            and question.asker in self._witnesses[question.sender]
        ]

    @atomic
    def review(self, answers: Iterable[Answer] = ()) -> Review:
        """End the round, and return the node's new model. Malformed and unrequested answers are ignored."""
        if (inspection := self._inspection) is None or inspection.number <= self._round:
            raise FedwardError("call guard.inspect(own, received) before each guard.review(answers)")
        review = inspection.review.copy()
        with self._isolate("review"):
            review.reject_evicted(self._evicted)  # the operator may have evicted a sender since the inspection
            return self._complete_review(
                review,
                inspection.number,
                answers=self._match_answers(inspection, review, select_messages(answers, Answer, "answers")),
                known_scores={self._querying_index: self._scores},
                compute_weights=lambda senders: {
                    sender: compute_metropolis_weight(len(senders), len(self._witnesses[sender]) + 1)
                    for sender in senders
                },
                combine=partial(_mix_models, review.validator.reference),
            )

    def _validate_models(self, layout: Layout, received: Any, digests: Mapping[Any, str]) -> ReviewState:
        self._runner.clear_cache()
        reference = layout.to_internal(layout.template)
        origin = OriginCheck(layout, reference, self._runner.written_keys, shared_start=False)
        validator = ReplyValidator(layout, reference, self._runner, self._inputs, origin)
        replies = {
            sender: validator.validate_reply(state, needs_digest=not digests.get(sender))
            for sender, state in validate_replies(received, layout).items()
        }
        # No voters: the node's own model has the scale of the data, and a few neighbours are no reliable majority.
        review = ReviewState.from_replies(validator, replies, voters=())
        review.digests = {sender: digest or digests.get(sender) for sender, digest in review.digests.items()}
        review.reject_evicted(self._evicted)
        for sender in replies.keys() - self._witnesses.keys():
            review.invalidate_reply(sender, f"{sender!r} is not a neighbour")
        return review

    def _make_query_round(
        self, number: int, review: ReviewState, replies: Mapping[ClientId, State]
    ) -> tuple[Defence, Round]:
        index, validator = self._querying_index, review.validator
        round = self._make_round(index, number, validator.layout, validator.reference, replies=replies)
        return self._defences[index], round

    def _answer_question(self, inspection: _Inspection, question: Question) -> Answer:
        sender, review = question.sender, inspection.review
        if sender not in self._scores:
            # An evicted sender is scanned on request, or its last neighbour would have no witness.
            with self._isolate("answer"):
                replies = {sender: review.valid_replies[sender]}
                self._scores |= self._score_replies(*self._make_query_round(inspection.number, review, replies))
        target, trigger = self._defences[self._querying_index].testify(self._scores[sender]) or (None, None)
        return Answer(
            question.asker,
            self.node,
            sender,
            inspection.number,
            str(review.digests[sender]),
            None if target is None else int(target),
            None if trigger is None else trigger.detach().to("cpu", torch.float32, copy=True),
            inspection.signatures.get(sender),
        )

    def _match_answers(
        self, inspection: _Inspection, review: ReviewState, answers: Iterable[Answer]
    ) -> dict[ClientId, list[Answer]]:
        """Return the valid answers about each sender's model, and reject the senders that sent different models."""
        by_question: dict[Question, Answer] = {}
        for answer in answers:
            if is_valid_answer(answer, self._runner.classes, self._inputs, self._tokens):
                by_question.setdefault(Question(answer.asker, answer.witness, answer.sender, answer.round), answer)
        matching: dict[ClientId, list[Answer]] = {}
        for sender in dict.fromkeys(question.sender for question in inspection.questions):
            digest, number = review.digests[sender], inspection.number
            received = [by_question[q] for q in inspection.questions if q.sender == sender and q in by_question]
            matching[sender] = [self._copy_to_device(answer) for answer in received if answer.digest == digest]
            if not (conflicting := [answer for answer in received if answer.digest != digest]):
                continue
            signed = self._is_signed(sender, number, digest, inspection.signatures.get(sender))
            if signed and any(self._is_signed(sender, number, answer.digest, answer.seal) for answer in conflicting):
                reason = f"{sender!r} signed two different models in round {number}"
                review.verdicts[sender] = Verdict(sender, False, reason, evict=True)
            elif not signed and not matching[sender]:
                # An unsigned conflict may be the witness's lie, so it affects this round only.
                review.verdicts[sender] = Verdict(sender, False, f"no other neighbour of {sender!r} saw the same model")
        return matching

    def _is_signed(self, sender: ClientId, round: int, digest: str | None, signature: Any) -> bool:
        if self._verify is None or not isinstance(signature, bytes) or not re.fullmatch("[0-9a-f]{64}", str(digest)):
            return False
        return self._verify(sender, round, str(digest), signature)

    def _copy_to_device(self, answer: Answer) -> Answer:
        if answer.trigger is None:
            return answer
        return replace(answer, trigger=answer.trigger.detach().to(self._runner.device, copy=True))

    def _export_state(self) -> dict[str, Any]:
        return {**super()._export_state(), "node": self.node}

    def _import_state(self, saved: dict[str, Any]) -> None:
        if saved["node"] != self.node:
            raise FedwardError(f"this is the state of node {saved['node']!r}, not {self.node!r}")
        super()._import_state(saved)
        self._inspection, self._scores = None, {}


def _mix_models(
    own: State, accepted: Mapping[ClientId, State], weights: Weights, combined: State | None
) -> tuple[State, dict[ClientId, float]]:
    if combined is None:
        shares = [weights[sender] for sender in accepted]
        combined = average_states([own, *accepted.values()], [1 - sum(shares), *shares])
    return combined, dict(weights)
