import pytest
from network.helpers import UNREACHED_DEADLINE, build_constant_model

from fedward.network import Node
from fedward.network.founding import write_group


class GroupHarness:
    """Writes a group's files, and builds its nodes in this process."""

    def __init__(self, directory):
        self.directory, self.nodes = directory, []

    def provision(self, links, deadline=UNREACHED_DEADLINE):
        """`links` is like "ab bc": members are letters, and each pair are neighbours."""
        pairs = links.split()
        names = sorted(set("".join(pairs)))
        neighbours = {name: [second for first, second in pairs if first == name] for name in names}
        self.roster = write_group(self.directory, names, links=neighbours, deadline=deadline)
        return self.roster

    def get_key_path(self, name):
        return self.directory / f"{name}.key"

    def start_node(self, name, model=None, **settings):
        settings = {"roster": self.directory / "roster.toml", "input_shape": (2,), "defence": "none"} | settings
        self.nodes.append(
            Node(model or build_constant_model(0), key=settings.pop("key", self.get_key_path(name)), **settings)
        )
        return self.nodes[-1]


@pytest.fixture
def group(tmp_path):
    group = GroupHarness(tmp_path)
    yield group
    for node in group.nodes:
        node.close(linger=False)
