"""One member of a group: runs a `PeerGuard` over the transport, inside the caller's training loop."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from fedward.core.errors import FedwardError, format_suggestion
from fedward.core.records import Answer, ClientId, Question, Review
from fedward.core.serialization import encode_tensors
from fedward.guard.peer import PeerGuard
from fedward.guard.states import digest
from fedward.guard.transaction import atomic
from fedward.inference.inputs import Inputs
from fedward.network import wire
from fedward.network.keys import read_key
from fedward.network.protocol import FetchError, Message
from fedward.network.roster import Address, Roster, read_roster
from fedward.network.store import NodeStore
from fedward.network.transport import Transport

_MODEL_MARGIN_BYTES = 2**16
_ANSWER_BASE_BYTES = 2**20
_ANSWER_BYTES_PER_VALUE = 32  # capacity for a few tensors of the size of one input

_logger = logging.getLogger(__name__)


class Node:
    """A networked peer. It listens from construction until `close`; call `exchange` after each round of training.

    If the node has saved state, construction loads the saved weights into `model`.

    Args:
        model: The model that the caller trains.
        roster: The group's roster file.
        key: This member's private key file.
        state: The directory for the node's state and verdict log; by default GROUP/NAME beside the key.
        listen: HOST or HOST:PORT. By default loopback, on the roster's port.
        shared: The keys of the model's state dict that are exchanged; by default, all tensors.
        **guard: Arguments of `PeerGuard`, such as `probes`, `labels` and `defence`.

    Attributes:
        round: The group's number for the last round that this node took part in; 0 before the first.
        missing: The neighbours that returned no model in that round, each with the reason.
        silent: The witnesses that returned no answer in that round, each with the reason.
        guard: The node's `PeerGuard`.
        address: The host and port on which the node listens.
        state_directory: The directory that holds the node's state and verdict log.
        memory: The caller's own state, such as an optimiser's, which is saved and restored with the node's.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        roster: str | Path | Roster,
        key: str | Path,
        state: str | Path | None = None,
        listen: str | None = None,
        shared: Iterable[str] | None = None,
        **guard: Any,
    ) -> None:
        self.roster = roster if isinstance(roster, Roster) else read_roster(roster)
        self._model, self._key = model, read_key(key)
        self.name, group = self._key.certificate.name, self.roster.group
        if self.name not in self.roster.members:
            raise FedwardError(f"{key} is the key of {self.name!r}, whom the roster does not list")
        if self.roster.members[self.name].certificate != self._key.certificate:
            raise FedwardError(f"the roster lists another key for {self.name!r} than {key}")
        self.address = _choose_listen_address(self.roster.members[self.name].address, listen)
        self.state_directory = Path(state or self._key.path.parent / group / self.name).expanduser().absolute()
        self.memory: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        self.silent: dict[str, str] = {}
        with ExitStack() as resources:
            self._store = NodeStore(self.state_directory, self._key.path, group, self.name)
            resources.callback(self._store.lock.release)
            guard.setdefault("log", self.state_directory / "verdicts.jsonl")
            self.guard = PeerGuard(model, node=self.name, neighbours=self.roster.graph, verify=self._verify, **guard)
            self._shared_keys = _select_shared_keys(model, shared)
            input_shape = Inputs.describe(guard.get("probes"), None, guard.get("input_shape"), None).shape
            self._max_answer_bytes = _ANSWER_BASE_BYTES + _ANSWER_BYTES_PER_VALUE * math.prod(input_shape or ())
            signed_round, saved_weights = self._store.read_signed_round(), self._restore_checkpoint()
            self.round = max(signed_round, self.guard.round)
            self._transport = Transport(self.roster, self._key, self.address, self.round)
            resources.callback(self._transport.close)
            if saved_weights:  # last, so that a failed construction leaves `model` unchanged
                model.load_state_dict(saved_weights, strict=False)
            self._resources: ExitStack | None = resources.pop_all()

    def exchange(self) -> Review:
        """Run one round: exchange models, query witnesses, load the aggregate into the model, and save.

        A call that raises leaves the model, the guard and its log unchanged. A signed `round` is not reused.
        """
        if self._resources is None:
            raise FedwardError("this node is closed; construct a new one to resume")
        state = self._model.state_dict()
        trained = {key: state[key].clone() for key in self._shared_keys}
        try:
            return atomic(self._run_round)(self.guard, trained)
        except BaseException:
            self._model.load_state_dict(trained, strict=False)
            raise

    def save(self) -> None:
        """Write the model, the guard's state and `memory`. `exchange` calls this in every round."""
        state = self._model.state_dict(keep_vars=True)
        # Neither training nor aggregation changes a frozen parameter that is not shared.
        frozen = {key for key, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad}
        frozen.difference_update(self._shared_keys)
        weights = {key: value for key, value in state.items() if isinstance(value, Tensor) and key not in frozen}
        self._store.save_checkpoint(model=weights, guard=self.guard.state_dict(), memory=self.memory)

    def close(self, *, linger: bool = True) -> None:
        """Stop listening. With `linger`, first wait up to one deadline for the others to finish the last round."""
        resources, self._resources = self._resources, None
        with resources or ExitStack():
            if resources and linger:
                self._transport.run_coroutine(self._transport.drain_requests())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(linger=error_type is None)

    def _run_round(self, guard: PeerGuard, trained: dict[str, Tensor]) -> Review:
        transport, own = self._transport, guard.broadcast(trained)
        self.round = self._store.reserve_round(transport.run_coroutine(transport.choose_next_round(guard.evicted)))
        received: dict[str, Any] = {}
        try:
            received, signatures, digests = self._exchange_models(own)
            questions = guard.inspect(own, received, round=self.round, seals=signatures, digests=digests)
            review = guard.review(self._exchange_answers(questions, received))
        finally:
            transport.run_coroutine(transport.end_round(isolated=not received))
        self._model.load_state_dict(review.state, strict=False)
        self.save()
        return review

    def _restore_checkpoint(self) -> dict[str, Tensor]:
        """Restore the guard and `memory`, and return the saved weights."""
        if (checkpoint := self._store.load_checkpoint()) is None:
            return {}
        state, weights = self._model.state_dict(), checkpoint["model"]
        try:
            for key in (*weights, *self._shared_keys):
                if key not in state or key not in weights or state[key].shape != weights[key].shape:
                    raise FedwardError(f"it is of another model, which differs in {key!r}")
            self.guard.load_state_dict(checkpoint["guard"])
        except FedwardError as error:
            raise FedwardError(f"cannot resume from {self.state_directory}: {error}") from None
        self.memory = checkpoint["memory"]
        return weights

    def _verify(self, sender: ClientId, round: int, model_digest: str, signature: bytes) -> bool:
        certificate = self.roster.members[str(sender)].certificate
        return certificate.verify_signature(self.roster.group, round, model_digest, signature)

    def _exchange_models(self, own: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, bytes], dict[str, str]]:
        """Return the neighbours' models that are signed for this round, with their signatures and digests."""
        message = Message(encode_tensors(own), self._key.sign_model(self.roster.group, self.round, str(digest(own))))
        max_bytes = 2 * len(message.body) + _MODEL_MARGIN_BYTES  # a neighbour may use a wider dtype
        messages, self.missing = self._transport.run_coroutine(
            self._transport.exchange_models(self.round, message, max_bytes)
        )
        states, signatures, digests = {}, {}, {}
        for sender in list(messages):
            body, signature = messages.pop(sender)  # frees each body once it is decoded
            try:
                state, model_digest = wire.decode_model(body)
                if not self._verify(sender, self.round, model_digest, signature):
                    raise FetchError(f"its model is not signed for round {self.round} of {self.roster.group!r}")
                states[sender], signatures[sender], digests[sender] = state, signature, model_digest
            except FetchError as error:
                self.missing[sender] = str(error)
        return states, signatures, digests

    def _exchange_answers(self, questions: list[Question], senders: Iterable[str]) -> list[Answer]:
        # An answer does not depend on the asker. Computed now, it can be served during the guard's next round.
        anticipated = [
            Question(asker, self.name, sender, self.round)
            for sender in senders
            for asker in sorted(self.roster.graph[sender].keys() - {self.name})[:1]
        ]
        own = {str(answer.sender): Message(wire.encode_answer(answer)) for answer in self.guard.answer(anticipated)}
        requests = {(str(question.witness), str(question.sender)): question for question in questions}
        messages, self.silent = self._transport.run_coroutine(
            self._transport.exchange_answers(own, requests, self._max_answer_bytes)
        )
        answers = []
        for (witness, sender), message in messages.items():
            try:
                answers.append(wire.decode_answer(message.body, requests[witness, sender]))
            except FetchError as error:
                self.silent[witness] = str(error)
        return answers


def _choose_listen_address(roster_address: Address, listen: str | None) -> Address:
    if listen is not None:
        return Address.parse(listen, roster_address.port)
    if roster_address.is_loopback:
        return roster_address
    _logger.warning(
        "This node listens on loopback only, but its address in the roster is %s. Unless a tunnel connects the two, "
        "pass --listen (in Python, listen=) with this machine's address.",
        roster_address,
    )
    return Address("127.0.0.1", roster_address.port)


def _select_shared_keys(model: nn.Module, shared: Iterable[str] | None) -> list[str]:
    tensor_keys = [key for key, value in model.state_dict().items() if isinstance(value, Tensor)]
    keys = list(tensor_keys if shared is None else shared)
    if unknown := sorted(map(str, set(keys).difference(tensor_keys))):
        raise FedwardError(f"shared has the unknown key {unknown[0]!r}; {format_suggestion(unknown[0], tensor_keys)}")
    return keys
