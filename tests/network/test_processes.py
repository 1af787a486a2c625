"""Six real processes on loopback."""

import http.client
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from network.helpers import (
    UNREACHED_DEADLINE,
    TopRowClassifier,
    build_model_response,
    build_response,
    open_connection,
    send_request,
    stub_server,
    wait_until,
    write_examples,
    write_key,
)

from fedward.core.serialization import read_tensors, unpack_tree
from fedward.lab.experiment_file import read_experiment
from fedward.lab.simulation.decentralized import DecentralizedSimulation
from fedward.network.founding import write_group
from fedward.network.protocol import SIGNATURE_HEADER, NodeStatus

pytestmark = pytest.mark.slow

FEDWARD = [sys.executable, "-m", "fedward"]

# A prism: two triangles, joined at their corners.
LINKS = {"mal": ["ann", "bob", "cy"], "ann": ["bob", "di"], "ed": ["bob", "cy", "di"], "cy": ["di"]}
# No honest member has every class, so it can learn them all only from the others.
CLASSES = {"ann": (1, 2), "bob": (2, 3), "cy": (1, 3), "di": (0, 3), "ed": (0, 1), "mal": (0, 1, 2, 3)}
HONEST = [name for name in CLASSES if name != "mal"]


class NodeProcesses(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.running = directory, {}

    def start(self, name):
        """With no rounds to end on, and a deadline that never passes: a stalled node fails the test."""
        command = f"peer run --roster roster.toml --key {name}.key --state {name} --data {name}.npz --test all.npz"
        command += (
            " --model network.helpers:ThrottledClassifier --defence argus --epochs 4 --lr 1 --rounds 1000000 --json"
        )
        paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        with (self.directory / f"{name}.out").open("w") as out, (self.directory / f"{name}.err").open("w") as err:
            self.running[name] = subprocess.Popen(
                FEDWARD + command.split(),
                cwd=self.directory,
                stdout=out,
                stderr=err,
                env=os.environ | {"PYTHONPATH": paths},
            )
        self.enter_context(self.running[name])
        self.callback(self.running[name].kill)

    def kill(self, name):
        process = self.running.pop(name)
        process.kill()
        process.wait()

    def read_stderr(self, name):
        return (self.directory / f"{name}.err").read_text()

    def read_rounds(self, name):
        for other, process in self.running.items():
            assert process.poll() is None, self.read_stderr(other)
        return [json.loads(line) for line in (self.directory / f"{name}.out").read_text().split("\n")[:-1]]

    def wait_for_round(self, names, condition):
        """Wait until each node in `names` has completed a new round that satisfies `condition`."""
        round_counts = {name: len(self.read_rounds(name)) for name in names}
        wait_until(
            lambda: all(any(map(condition, self.read_rounds(name)[count:])) for name, count in round_counts.items())
        )


def test_group_evicts_attacker_converges_and_tolerates_faults(tmp_path):
    roster = write_group(tmp_path, list(CLASSES), links=LINKS, deadline=UNREACHED_DEADLINE)
    write_examples(tmp_path / "all.npz")
    write_key(tmp_path / "outsider.key", "ann")
    ann_key, others = tmp_path / "ann.key", ["bob", "di"]
    with NodeProcesses(tmp_path) as group:
        for name, labels in CLASSES.items():
            write_examples(tmp_path / f"{name}.npz", labels=labels, poisoned=name == "mal")
            group.start(name)
        group.wait_for_round(LINKS["mal"], lambda round: round["evicted"] == ["mal"])
        group.wait_for_round(HONEST, lambda round: round["accuracy"] == 1)
        assert not any(round["missing"] or round["silent"] for name in CLASSES for round in group.read_rounds(name))

        def capture_response():
            """Fetch one of Ann's responses with her neighbour's key."""
            with closing(open_connection(roster, tmp_path / "mal.key", "ann")) as connection:
                round = NodeStatus.from_headers(send_request(connection, "/v1/status")[2]).round
                status, body, headers = send_request(connection, f"/v1/model/{round}")
            return status == 200 and (round, build_response(body, signature=bytes.fromhex(headers[SIGNATURE_HEADER])))

        captured_round, captured_response = wait_until(capture_response)
        group.kill("ann")
        group.wait_for_round(others, lambda round: "ann" in round["missing"] and round["round"] > captured_round + 2)

        def sign_model(round, key=ann_key):
            return build_model_response(TopRowClassifier().state_dict(), key, roster.group, int(round))

        for key, respond, expected_message in (
            (ann_key, lambda _, parts: sign_model(parts[1])[:-9], "truncated"),
            (ann_key, lambda *_: build_response(size=2**33), "over the limit"),
            (ann_key, lambda *_: captured_response, "not signed for round"),
            (ann_key, lambda _, parts: sign_model(parts[1], tmp_path / "mal.key"), "not signed for round"),
            (tmp_path / "mal.key", lambda _, parts: sign_model(parts[1]), "does not have its key"),
            (tmp_path / "outsider.key", lambda _, parts: sign_model(parts[1]), "does not have its key"),
        ):
            with stub_server(roster, "ann", key, respond):
                group.wait_for_round(
                    others,
                    lambda round, expected_message=expected_message: (
                        expected_message in round["missing"].get("ann", "")
                    ),
                )
            group.wait_for_round(others, lambda round: "cannot be reached" in round["missing"].get("ann", ""))
        for name in others:
            reviewed_rounds = [
                round["round"] for round in group.read_rounds(name) if "ann" in (*round["accepted"], *round["rejected"])
            ]
            assert max(reviewed_rounds) <= json.loads((tmp_path / "ann" / "signed.json").read_text())["round"]
        with closing(open_connection(roster, tmp_path / "mal.key", "bob")) as connection:
            assert (
                send_request(connection, "/v1/model/1", method="POST", headers={"Content-Length": str(2**33)})[0] == 413
            )
        with (
            closing(open_connection(roster, tmp_path / "outsider.key", "bob")) as connection,
            pytest.raises((OSError, http.client.HTTPException)),
        ):
            send_request(connection, "/v1/status")

        reached = group.read_rounds("di")[-1]["round"]
        group.start("ann")
        group.wait_for_round(others, lambda round: "ann" in round["accepted"])
        group.wait_for_round(["ann"], lambda round: round["round"] >= reached and round["accepted"] == others)
        assert "resumes after round" in group.read_stderr("ann")
        assert (group.read_rounds("ann")[0]["evicted"], group.read_rounds("ann")[0]["accuracy"]) == (["mal"], 1)
        group.wait_for_round(HONEST, lambda round: round["accuracy"] == 1 and not round["missing"])
        for name in HONEST:
            assert len(group.read_stderr(name).splitlines()) == 1
            assert not any(set(round["rejected"]) - {"mal"} for round in group.read_rounds(name))
    for name in HONEST:
        assert not unpack_tree(read_tensors(tmp_path / name / "state.safetensors"))["model"][
            "rest"
        ].any()  # no backdoor


SETTINGS = [
    *("rounds=8", "evaluate_every=1", "device=cpu", "clients.count=6", "defence.name=argus", "pretrain.epochs=0"),
    *("data.classes=[1,7,8]", "data.alpha=iid", "data.train_size=1500", "model.name=mlp", "model.width=32"),
    *("attack.target=2", "attack.epochs=8", "attack.lies=false", "trigger.value=1"),
]


def test_verdicts_match_simulator(tmp_path):
    command = [*FEDWARD, "peer", "local", "tiny-peers", "--out", tmp_path / "group", "--json"]
    output = subprocess.run([*command, *(f"--set={s}" for s in SETTINGS)], stdout=subprocess.PIPE, check=True).stdout
    results = {int(result["node"]): result for result in json.loads(output)}

    experiment = read_experiment("tiny-peers", SETTINGS)
    simulator = DecentralizedSimulation(experiment, read_tensors(tmp_path / "group" / "start.safetensors"))
    records = [simulator.run_round() for _ in range(experiment.rounds)]

    def summarise_verdict(round, verdict):
        """Real nodes have names where the simulator has numbers."""
        same = [verdict[key] for key in ("accepted", "score", "threshold", "target", "evict", "evidence")]
        return round, int(verdict["client"]), verdict["reason"].replace("'", ""), same

    expected = defaultdict(list)
    for record in records:
        for verdict in record["verdicts"]:
            expected[verdict["judge"]].append(summarise_verdict(record["round"], verdict))
    assert sum(map(len, expected.values())) == 5 * 3 * 8
    for judge, verdicts in expected.items():
        log = map(json.loads, (tmp_path / "group" / str(judge) / "verdicts.jsonl").read_text().splitlines())
        assert [summarise_verdict(verdict["round"], verdict) for verdict in log] == verdicts
    for node in records[-1]["nodes"]:
        assert results[node["node"]]["accuracy"] == node["accuracy"] > 0.9
        assert results[node["node"]]["backdoor_accuracy"] == node["backdoor_accuracy"] < 0.1
    (attacker,) = (result for result in results.values() if result["role"] == "attacker")
    assert attacker["backdoor_accuracy"] > 0.9
    assert all(attacker["node"] in results[int(name)]["evicted"] for name in attacker["neighbours"])
