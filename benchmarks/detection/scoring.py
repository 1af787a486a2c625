"""Scores every reply of a bank with the default defence, as if the guard saw its sender for the first time."""

import copy
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from benchmarks.detection.banks import BankRound, has_working_backdoor
from fedward import Guard, Round, Verdict
from fedward.core.records import ClientId
from fedward.defences.contrast.consistency import check_consistency
from fedward.defences.contrast.context import RoundContext
from fedward.defences.contrast.detectors import DETECTORS
from fedward.defences.contrast.server import Contrast
from fedward.lab.simulation.context import ExperimentContext


def score_bank(
    context: ExperimentContext, rounds: Iterable[BankRound], detector_names: Collection[str] = (), **changes: Any
) -> list[dict[str, Any]]:
    """Return a record for each reply after the warm-up, except poisoned ones whose backdoor does not work.

    Only ordinary clients calibrate the guard. Each special client is judged as if it had joined them alone.

    Args:
        detector_names: The detectors to run. By default, all.
        changes: Fields of `ContrastConfig`, to ablate them.
    """
    records: list[dict[str, Any]] = []

    def select_replies(round: Round, *extra: ClientId) -> Round:
        return replace(round, replies={c: r for c, r in round.replies.items() if c in ordinary or c in extra})

    class RecordingContrast(Contrast):
        config = replace(Contrast.config, **changes)
        detectors = tuple(each for each in DETECTORS if not detector_names or each.name in detector_names)

        def _measure_round(self, round: Round, context: RoundContext) -> RoundContext:
            context = super()._measure_round(select_replies(round), context)
            context.norms.by_client.update({client: round.norm(reply) for client, reply in round.replies.items()})
            return context

        def decide(self, round: Round, scores: Mapping[ClientId, Any]) -> list[Verdict]:
            scores = self._search_suspects(round, scores)
            seconds = (time.process_time() - start) / len(scores)
            honest = {c: self._clip_reply(round, r) for c, r in round.replies.items() if "target" not in labels[c]}
            consistency = check_consistency(_copy_memory(round), round.cache["context"], honest, {})
            for client in scores if len(scores) > len(ordinary) else ():
                subset = _copy_memory(select_replies(round, client))
                assessment = self._assess_replies(subset, {c: scores[c] for c in subset.replies})[client]
                energy = scores[client].get("energy")
                factor = min((assessment.threshold - assessment.doubt) / self.config.doubt_range, 1)
                factor *= consistency[client].weight_factor if client in consistency else 1
                outcome = {
                    "margin": assessment.score - assessment.threshold,
                    "z_scores": assessment.z_scores,
                    "is_held": factor < 0.5,
                    "label": assessment.detection.label,
                    "is_inconsistent": client in consistency and consistency[client].reason is not None,
                    "features": energy and energy.features.features,
                    "seconds": seconds,
                }
                records.append(labels[client] | outcome)
            self._assess_replies(select_replies(round), {client: scores[client] for client in ordinary})
            return [Verdict(client, False, "the bank holds the next broadcast") for client in scores]

    inputs = context.get_guard_inputs(context.server_rows)
    guard = Guard(context.make_model(), **inputs, defence=RecordingContrast(), seed=context.experiment.seed)
    for broadcast, replies, labels in rounds:
        ordinary = [client for client, label in labels.items() if label["type"] == "ordinary"]
        kept = {c: r for c, r in replies.items() if "target" not in labels[c] or has_working_backdoor(labels[c])}
        start = time.process_time()
        guard.broadcast(broadcast)
        guard.review(kept)
    return records


def _copy_memory(round: Round) -> Round:
    return replace(round, memory=copy.deepcopy(round.memory))
