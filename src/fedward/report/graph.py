"""Summarises the peer graph of a decentralized run."""

from collections.abc import Sequence
from functools import partial

import networkx as nx
import numpy as np
from matplotlib.axes import Axes

from fedward.report.charts import Chart
from fedward.results.summary import FINAL_ROUNDS, Record, compute_mean, compute_rejection_rate, group_pairs

MAX_DRAWN_EDGES = 300
MAX_ANALYSED_NODES = 512
TRUST_COLOURS = {"trusted": "#b4c0cf", "suspected, or last model rejected": "#e69f00", "evicted": "#c8372d"}
_TRUSTED, _SUSPECTED, _EVICTED = TRUST_COLOURS


def compute_success_by_distance(manifest: Record, rounds: Sequence[Record]) -> dict[int, float | None]:
    """Return the honest nodes' mean final attack success rate, by hop count from the nearest attacker."""
    if not (manifest["attackers"] and manifest["edges"]):
        return {}
    hops = nx.multi_source_dijkstra_path_length(nx.Graph(manifest["edges"]), manifest["attackers"])
    evaluations = [record["nodes"] for record in rounds if "nodes" in record][-FINAL_ROUNDS:]
    rates = group_pairs((hops[node["node"]], node["backdoor_accuracy"]) for nodes in evaluations for node in nodes)
    return {distance: compute_mean(values) for distance, values in rates.items()}


def compute_final_trust(verdicts: Sequence[Record]) -> dict[tuple[int, int], str]:
    """Return the last trust state of each (reviewer, neighbour) pair."""
    trust: dict[tuple[int, int], str] = {}
    for verdict in verdicts:
        edge = verdict["judge"], verdict["client"]
        if verdict["evict"] or (trust.get(edge) == _EVICTED and not verdict["accepted"]):
            trust[edge] = _EVICTED
        else:
            trust[edge] = _SUSPECTED if verdict["evidence"].get("suspected") or not verdict["accepted"] else _TRUSTED
    return trust


def summarise_graph(manifest: Record, verdicts: Sequence[Record]) -> Record:
    """Return a chart of the final trust states, and the contraction factor at zero and the measured FPR."""
    graph, summary = nx.Graph(manifest["edges"]), Record(chart=None, factors=[])
    if len(graph) <= MAX_ANALYSED_NODES:
        from fedward.guard.convergence import contraction_factor  # imports torch, which only this needs

        fpr = compute_rejection_rate(verdict for verdict in verdicts if not verdict["poisoned"])
        summary["factors"] = [(rate, contraction_factor(graph, rate)) for rate in (0, fpr) if rate is not None]
    if graph.number_of_edges() <= MAX_DRAWN_EDGES:
        draw = partial(_draw_graph, graph, compute_final_trust(verdicts), manifest["attackers"])
        summary["chart"] = Chart("Trust between peers", "", list(TRUST_COLOURS.items()), draw)
    return summary


def _draw_graph(graph: nx.Graph, trust: dict[tuple[int, int], str], attackers: Sequence[int], axes: Axes) -> None:
    positions = nx.kamada_kawai_layout(graph)
    for node, neighbour in graph.to_directed().edges:
        state = trust.get((node, neighbour))
        half_edge = np.transpose([positions[node], (positions[node] + positions[neighbour]) / 2])
        width = 2.8 if state in (_SUSPECTED, _EVICTED) else 1.2
        axes.plot(*half_edge, "-" if state else ":", color=TRUST_COLOURS[state or _TRUSTED], linewidth=width)
    for node, position in positions.items():
        fill, text = ("#1c2430", "white") if node in attackers else ("white", "#1c2430")
        circle = {"boxstyle": "circle", "facecolor": fill, "edgecolor": "#5b6675"}
        axes.annotate(
            node, position, color=text, size=7 if len(graph) <= 40 else 3, ha="center", va="center", bbox=circle
        )
    axes.set(aspect="equal", position=(0, 0.02, 1, 0.96))
    axes.set_axis_off()
