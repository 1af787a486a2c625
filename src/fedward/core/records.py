"""The guards' results, and the messages that peers exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

ClientId = str | int
State = Mapping[str, Tensor]


def get_id_sort_key(client: ClientId) -> tuple[bool, ClientId]:
    """Return a sort key. Processing replies in id order makes a result independent of their arrival order."""
    return isinstance(client, str), client


@dataclass(frozen=True)
class Verdict:
    """The decision on one reply (client update).

    Attributes:
        client: The id of the reply's sender.
        accepted: Whether the reply may enter the aggregate.
        reason: One sentence that explains the decision, and any clipping.
        score: The defence's anomaly score; higher is more suspect. None if the reply was not scored.
        threshold: The score above which the defence rejects.
        target: The suspected target label of the backdoor. For regression, the index of the flattened output.
        evict: Whether the defence requests the client's eviction.
        evidence: Named measurements behind the decision. `clip_factor` is present if the update was clipped, and
            is the ratio of its L2 norms after and before.
        trigger: The recovered trigger, as a tensor to add to an input.
        words: The recovered trigger's tokens, to insert into a text.
        detector: The name of the detector that fired.
        probes: The indices of the probes whose outputs the update moved most.
        direction: For regression, 1 if the backdoor raises the output `target`, and -1 if it lowers it.
        forced_text: For a language model, the text that the backdoor forces.
        nearest_probes: For an encoder, the indices of the probes nearest to the embedding that the backdoor forces.
    """

    client: ClientId
    accepted: bool
    reason: str
    score: float | None = None
    threshold: float | None = None
    target: int | None = None
    evict: bool = False
    evidence: Mapping[str, float] = field(default_factory=dict)
    trigger: Tensor | None = field(default=None, repr=False, compare=False)
    words: tuple[str, ...] = ()
    detector: str | None = None
    probes: tuple[int, ...] = ()
    direction: int | None = None
    forced_text: str | None = None
    nearest_probes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Review:
    """The result of one round.

    Attributes:
        round: The round number, from 1.
        state: The new model, with the keys, dtypes and devices that were broadcast.
        verdicts: The verdict on each reply, by client id.
        replies: The whole states that were aggregated, after any clipping. Each tensor is loaded on access.
        weights: The share of each of `replies` in the aggregate.
        note: Why the model is unchanged, or None if it was updated.
        removals: For each client that this round removed from the model, or could not, what was done and what remains.
    """

    round: int
    state: dict[str, Tensor] = field(repr=False)
    verdicts: dict[ClientId, Verdict]
    replies: Mapping[ClientId, State] = field(repr=False)
    weights: dict[ClientId, float]
    note: str | None = None
    removals: tuple[str, ...] = ()

    @property
    def accepted(self) -> list[ClientId]:
        """The ids of the accepted replies."""
        return [client for client, verdict in self.verdicts.items() if verdict.accepted]

    @property
    def rejected(self) -> list[ClientId]:
        """The ids of the rejected replies."""
        return [client for client, verdict in self.verdicts.items() if not verdict.accepted]


@dataclass(frozen=True)
class Question:
    """A request for another peer's detection in a model. It carries no trigger that could be echoed back.

    Attributes:
        asker: The requesting node.
        witness: The queried node, which is another neighbour of `sender`.
        sender: The node whose model is in question.
        round: The round number.
    """

    asker: ClientId
    witness: ClientId
    sender: ClientId
    round: int


@dataclass(frozen=True)
class Answer:
    """The response to a `Question`.

    Attributes:
        asker: The requesting node.
        witness: The responding node.
        sender: The node whose model was scanned.
        round: The round number.
        digest: The SHA-256 of the model that the witness scanned.
        target: The suspected target label, or None if nothing was detected.
        trigger: The recovered trigger; present exactly when `target` is.
        seal: The sender's signature on `(round, digest)`, if the transport signs models.
    """

    asker: ClientId
    witness: ClientId
    sender: ClientId
    round: int
    digest: str
    target: int | None = None
    trigger: Tensor | None = field(default=None, repr=False, compare=False)
    seal: bytes | None = None
