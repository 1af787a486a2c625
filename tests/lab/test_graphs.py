import networkx as nx
import numpy as np
import pytest

from fedward import FedwardError
from fedward.lab.config.settings import Graph
from fedward.lab.simulation.graphs import build_graph, order_nonadjacent_first, read_edge_list

PLAIN = "0,1\n1,2\n2,3\n3,0\n0,2\n"
EDGES = [(0, 1), (0, 2), (0, 3), (1, 2), (2, 3)]


def get_edges(graph):
    return sorted(tuple(sorted(edge)) for edge in graph.edges)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "edges").write_bytes(content.encode() if isinstance(content, str) else content)
        return get_edges(read_edge_list(tmp_path / "edges"))

    return read


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"kind": "regular"}, 24),
        ({"kind": "regular", "degree": 13}, 104),
        ({"kind": "ring"}, 16),
        ({"kind": "complete"}, 120),
        ({"kind": "small-world", "degree": 4}, 32),
        ({"kind": "erdos-renyi", "probability": 1}, 120),
    ],
)
def test_generated_graph_is_connected_with_expected_edge_count(settings, count):
    graph = build_graph(Graph(**settings), 16, seed=0)
    assert (sorted(graph), graph.number_of_edges(), nx.is_connected(graph)) == (list(range(16)), count, True)


def test_sparse_graph_is_resampled_until_connected_and_is_seeded():
    first, again, other = (build_graph(Graph(kind="erdos-renyi", probability=0.15), 16, seed) for seed in (0, 0, 1))
    assert nx.is_connected(first)
    assert get_edges(first) == get_edges(again) != get_edges(other)


@pytest.mark.parametrize(
    ("settings", "nodes", "message"),
    [
        ({"degree": 8}, 6, "at least 9 nodes"),
        ({"degree": 3}, 7, "even"),
        ({"degree": 1}, 6, "disconnected; raise graph.degree"),
        ({"kind": "erdos-renyi", "probability": 0}, 6, "raise graph.probability"),
        ({"kind": "small-world"}, 6, "even graph.degree"),
        ({"kind": "complete"}, 4096, "limit of 200,000"),
        ({"path": "no/such/file"}, 4, "cannot read"),
    ],
)
def test_impossible_graph_is_rejected(settings, nodes, message):
    with pytest.raises(FedwardError, match=message):
        build_graph(Graph(**settings), nodes, seed=0)


SPELLINGS = {
    **{repr(mark): PLAIN.replace(",", mark) for mark in (",", " ", "\t", "; ", "|", "\u00a0", "-", " -- ")},
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "title and header": "Our links,\n,\nnode1,node2\n" + PLAIN + ",\n\n",
    "comments": "# 4 nodes\n" + PLAIN.replace("\n", " # 1 link\n"),
    "node count": "4\n" + PLAIN,
    "quoted": "".join(f'"{a}","{b}"\n' for a, b in EDGES),
    "from one": "".join(f"{a + 1} {b + 1}\n" for a, b in EDGES),
    "gaps": "".join(f"{a * 5} {b * 5}\n" for a, b in EDGES),
    "both ways": "".join(f"{a} {b}\n{b} {a}\n" for a, b in EDGES),
    "decimals": "".join(f"{a:.1f},{b:.1f}\n" for a, b in EDGES),
    "numpy": "".join(f"{a:.18e} {b:.18e}\n" for a, b in EDGES),
    **{extra: PLAIN.replace("\n", f" {extra}\n") for extra in ("{}", "1.0", "{'weight': 1}", "fibre")},
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_edge_list_formats_are_equivalent(read, text):
    assert read(text) == EDGES


@pytest.mark.parametrize(
    "row", ["NaN,1", ",1", "1,", "#DIV/0!,1", "#N/A,1", "-1,2", "1 -3", "1.5,2", "1,1", "1,3,0.5", "1 3 1 2"]
)
def test_damaged_row_is_rejected(read, row):
    with pytest.raises(FedwardError, match="line 2"):
        read(f"source,target\n{row}\n{PLAIN}")
    with pytest.raises(FedwardError, match="line 6"):
        read(PLAIN + row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("alice,bob\n", "no edges"),
        (PLAIN + "7,8\n", r"nothing joins the nodes \[7, 8\]"),
        ("5\n" + PLAIN, "count of 5 nodes"),
        (PLAIN.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_edge_list_is_rejected(read, content, message):
    with pytest.raises(FedwardError, match=message):
        read(content)


def test_numeric_header_is_skipped_where_node_count_identifies_it(tmp_path):
    (tmp_path / "edges").write_text("0,1\n1,2\n2,3\n3,1\n")
    settings = Graph(path=tmp_path / "edges")
    assert nx.utils.graphs_equal(build_graph(settings, 3, seed=0), nx.cycle_graph(3))
    assert build_graph(settings, 4, seed=0).number_of_edges() == 4


def test_node_count_must_equal_client_count(tmp_path):
    (tmp_path / "edges").write_text(PLAIN)
    with pytest.raises(FedwardError, match="has 4 nodes"):
        build_graph(Graph(path=tmp_path / "edges"), 5, seed=0)


@pytest.mark.parametrize("seed", range(5))
def test_first_nodes_are_nonadjacent(seed):
    ring = nx.cycle_graph(9)
    order = order_nonadjacent_first(ring, np.random.default_rng(seed).permutation(9).tolist())
    assert not ring.subgraph(order[:3]).edges
    assert sorted(order) == list(range(9))
