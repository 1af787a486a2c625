"""The communication graph of a decentralized run: generated, or read from an edge list."""

import re
from pathlib import Path

import networkx as nx

from fedward.core.errors import FedwardError
from fedward.core.files import read_text
from fedward.core.seeding import derive_seed
from fedward.lab.config.settings import Graph

_MAX_ATTEMPTS = 100
_MAX_BYTES = 2**24
_MAX_EDGES = 200_000
_NUMBER = r"[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?"


def build_graph(settings: Graph, nodes: int, seed: int) -> nx.Graph:
    """Return a connected graph on the nodes 0 to `nodes − 1`."""
    if settings.path is not None:
        graph = read_edge_list(settings.path, nodes)
        if len(graph) != nodes:
            raise FedwardError(f"{settings.path} has {len(graph)} nodes; set clients.count to that, not {nodes}")
        return graph
    for attempt in range(_MAX_ATTEMPTS):
        graph = _generate_graph(settings, nodes, derive_seed(seed, "graph", attempt) % 2**32)
        if nx.is_connected(graph):
            return graph
    raise FedwardError(
        f"{_MAX_ATTEMPTS} {settings.kind} graphs on {nodes} nodes were all disconnected; "
        f"raise graph.{'probability' if settings.kind == 'erdos-renyi' else 'degree'}"
    )


def _generate_graph(settings: Graph, nodes: int, seed: int) -> nx.Graph:
    kind, degree = settings.kind, settings.degree
    mean_degree = {"ring": 2, "complete": nodes - 1, "erdos-renyi": settings.probability * nodes}.get(kind, degree)
    if mean_degree * nodes / 2 > _MAX_EDGES:
        raise FedwardError(f"this {kind} graph on {nodes} nodes is over the limit of {_MAX_EDGES:,} edges")
    if kind == "ring":
        return nx.cycle_graph(nodes)
    if kind == "complete":
        return nx.complete_graph(nodes)
    if kind == "erdos-renyi":
        return nx.fast_gnp_random_graph(nodes, settings.probability, seed)
    if degree >= nodes:
        raise FedwardError(f"graph.degree={degree} needs at least {degree + 1} nodes, got {nodes}")
    if kind == "small-world":
        if degree % 2:
            raise FedwardError(f"a small-world graph needs an even graph.degree, got {degree}")
        return nx.watts_strogatz_graph(nodes, degree, settings.probability, seed)
    if degree * nodes % 2:
        raise FedwardError(f"no {degree}-regular graph has {nodes} nodes; make graph.degree or clients.count even")
    if degree > nodes // 2:  # drawing a dense regular graph directly may not terminate
        return nx.complement(nx.random_regular_graph(nodes - 1 - degree, nodes, seed))
    return nx.random_regular_graph(degree, nodes, seed)


def read_edge_list(path: Path, node_count: int | None = None) -> nx.Graph:
    """Read two node numbers per line, with any common separator. Nodes are renumbered from 0, in order."""
    edges: list[tuple[int, int]] = []
    declared_count = None
    for line_number, line in enumerate(read_text(path.expanduser(), _MAX_BYTES).splitlines(), 1):
        location = f"{path}, line {line_number}"
        # A spreadsheet's "#N/A" is a damaged cell, not a comment.
        text = re.sub(r"#(?![A-Z/0]+[!?]|N/A).*", "", line)
        cells = re.findall(r"[^\s,;|\"']+", re.sub(r"(?<=\d)(-+|\s+-+\s+)(?=\d)", " ", text))
        ends = [_parse_node(cell) for cell in cells[:2]]
        if not cells or (not edges and not any(re.fullmatch(_NUMBER, cell) for cell in cells[:2])):
            continue  # an empty row; or a title or a header above the edges
        if not edges and (size := _parse_node(text.strip())) is not None:
            declared_count = size
            continue
        if len(ends) < 2 or ends[0] is None or ends[1] is None:
            raise FedwardError(
                f"{location}: expected two node numbers, got {line.strip()!r:.60}. A comment starts with #"
            )
        # Further numbers are weights, an index or an adjacency list: none may be dropped silently.
        if [float(extra) for extra in re.findall(_NUMBER, " ".join(cells[2:]))] not in ([], [1]):
            raise FedwardError(f"{location}: edges have no weights or other numbers; keep only two columns")
        if ends[0] == ends[1]:
            raise FedwardError(f"{location}: node {ends[0]} is joined to itself")
        edges.append((ends[0], ends[1]))
        if len(edges) > _MAX_EDGES:
            raise FedwardError(f"{path} is over the limit of {_MAX_EDGES:,} edges")
    if not edges:
        raise FedwardError(f"{path} holds no edges; write each as two node numbers on a line")
    graph = nx.Graph(edges)
    if edges[0] == (0, 1) and graph.degree[0] == 1 and len(graph) - 1 == node_count:
        graph = nx.Graph(edges[1:])  # pandas's default header, above nodes that are numbered from 1
    if declared_count not in (None, len(graph)):
        raise FedwardError(f"{path} starts with a count of {declared_count} nodes, but its edges join {len(graph)}")
    if not nx.is_connected(graph):
        component = sorted(min(nx.connected_components(graph), key=len))
        raise FedwardError(f"{path} is disconnected: nothing joins the nodes {component!r:.80} to the rest")
    return nx.convert_node_labels_to_integers(graph, ordering="sorted")


def _parse_node(cell: str) -> int | None:
    """Parse a node number, including 3.0 and 3.000e+00, as spreadsheets and NumPy write them."""
    value = float(cell) if re.fullmatch(_NUMBER, cell) else -1.0
    return int(value) if 0 <= value < 2**53 and value.is_integer() else None


def place_attackers(graph: nx.Graph, order: list[int], placement: str) -> list[int]:
    """Return the nodes of a random `order`, with those that `placement` selects as attackers first.

    "together" selects a connected subgraph, so that the peers queried about an attacker are attackers too.
    "around" selects the nodes nearest to one victim.
    """
    if placement == "apart":
        return order_nonadjacent_first(graph, order)
    nearest = list(nx.bfs_tree(graph, order[0], sort_neighbors=sorted))
    return nearest if placement == "together" else [*nearest[1:], order[0]]


def order_nonadjacent_first(graph: nx.Graph, order: list[int]) -> list[int]:
    """Reorder the nodes so that a greedy independent set comes first."""
    independent: dict[int, None] = {}
    for node in order:
        if not any(neighbour in independent for neighbour in graph[node]):
            independent[node] = None
    return [*independent, *(node for node in order if node not in independent)]
