"""Tests that need a CUDA device. The laboratory's tests that leave `device` alone run there too."""

import pytest
import torch
import torch.nn.functional as F
from fixtures import (
    SHAPE,
    add_noise,
    assert_same_state,
    build_toy_model,
    get_trained_cnn,
    load_fashion,
    make_toy_probes,
    train_copy,
)
from lab.small import read_outputs, small

from fedward import Guard, PeerGuard
from fedward.core.seeding import seed_global_rng
from fedward.defences import DEFENCES, PEER_DEFENCES
from fedward.lab.attacks import ATTACKS
from fedward.lab.execution import jobs, runner
from fedward.lab.experiment_file import read_experiment
from fedward.lab.models import IMAGE_MODELS, MODELS
from fedward.lab.simulation.context import clear_contexts
from fedward.lab.study import run_experiment
from fedward.lab.training.cuda_graph import CudaGraphStep
from fedward.lab.training.loop import cross_entropy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def move_state(device, state):
    return {key: value.to(device) for key, value in state.items()}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_cuda_graph_matches_eager_gradients_and_statistics(name):
    def build_model():
        with seed_global_rng("replayed"):
            return MODELS.load(name)((3, 16, 16), 10).to("cuda", torch.float64).train()

    replay, model = CudaGraphStep(build_model(), cross_entropy), build_model()
    for step, size in enumerate([6, 4, 6, 4]):
        x, y = torch.randn(size, 3, 16, 16, device="cuda", dtype=torch.float64), torch.arange(size).cuda()
        with seed_global_rng(step, device=x.device):
            replayed = replay.compute_gradients(x, y)
        with seed_global_rng(step, device=x.device):
            real = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        torch.testing.assert_close(replayed, list(real))
        torch.testing.assert_close(replay.model.state_dict(), model.state_dict())


def test_bfloat16_training_learns(tmp_path):
    changes = ["rounds=8", "pretrain.epochs=0", "data.alpha=iid", "attack.name=none", "defence.name=none"]
    assert (
        run_experiment(read_experiment("tiny", [*changes, "training.precision=bfloat16"]), tmp_path)["accuracy"] > 0.6
    )


@pytest.mark.parametrize("mode", ["", "-peers"])
@pytest.mark.parametrize("preset", ["forecast", "segmentation"])
def test_other_tasks_run_under_the_default_defence(preset, mode, tmp_path):
    changes = ["rounds=2", "attack.start=2", "pretrain.epochs=1"]
    assert run_experiment(read_experiment(preset + mode, changes), tmp_path)["accuracy"] > 0.1


@pytest.mark.parametrize("preset", ["tiny", "tiny-peers"])
def test_run_resumed_each_round_matches_continuous_run(preset, tmp_path, monkeypatch):
    experiment = read_experiment(preset, ["rounds=3", "model.name=resnet18", "clients.count=6", "data.train_size=600"])
    run_experiment(experiment, tmp_path / "continuous")

    def restart_each_round(experiment, start, saved, seconds, executor):
        while True:
            clear_contexts()
            yield (segment := runner.run_segment(experiment, start, saved, 0))
            if segment.trigger_images is not None:
                return
            saved = segment.state

    monkeypatch.setattr(jobs, "iterate_segments", restart_each_round)
    run_experiment(experiment, tmp_path / "resumed")
    assert read_outputs(tmp_path / "resumed") == read_outputs(tmp_path / "continuous")


@pytest.mark.parametrize("attack", ATTACKS.entries)
@pytest.mark.parametrize("preset", ["tiny", "tiny-peers"])
def test_every_attack_runs(preset, attack, tmp_path):
    changes = ["rounds=2", "attack.start=1", "attack.epochs=1", "attack.count=2", "data.train_size=800"]
    run_experiment(read_experiment(preset, [*changes, f"attack.name={attack}", "defence.name=none"]), tmp_path)
    (*rounds, _), _ = read_outputs(tmp_path)
    assert any(verdict["poisoned"] for verdict in rounds[-1]["verdicts"]) == (attack != "none")
    assert all(verdict["accepted"] for verdict in rounds[-1]["verdicts"])


@pytest.mark.parametrize("inputs", [{"probes": make_toy_probes()}, {"input_shape": SHAPE}], ids=["probes", "no probes"])
@pytest.mark.parametrize("state_device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", DEFENCES.entries)
def test_cuda_server_accepts_replies_from_any_device(name, state_device, inputs, tmp_path):
    def run_round(guard, state):
        sent = guard.broadcast(state)
        return guard.review(
            {c: move_state(["cpu", "cuda"][c % 2], add_noise(sent, c, 0.01 + 0.002 * c)) for c in range(7)}
        )

    model = build_toy_model().cuda()
    guard, restored = (Guard(model, defence=name, **inputs, seed=seed) for seed in (0, 1))
    state = run_round(guard, move_state(state_device, model.state_dict())).state
    assert {value.device.type for value in state.values()} == {state_device}
    guard.save(tmp_path / "guard")
    restored.load(tmp_path / "guard")
    first, second = run_round(guard, state), run_round(restored, state)
    assert [v.accepted for v in first.verdicts.values()] == [v.accepted for v in second.verdicts.values()]
    torch.testing.assert_close(first.state, second.state, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("state_device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PEER_DEFENCES.entries)
def test_cuda_node_interoperates_with_cpu_node(name, state_device):
    graph = {sender: ["cuda", "cpu"] for sender in range(4)}
    guards = {
        device: PeerGuard(
            build_toy_model().to(device), node=device, neighbours=graph, probes=make_toy_probes(), defence=name
        )
        for device in ("cuda", "cpu")
    }
    received = {sender: add_noise(build_toy_model().state_dict(), sender, 0.05) for sender in graph}
    own = {"cuda": move_state(state_device, build_toy_model().state_dict()), "cpu": build_toy_model().state_dict()}
    questions = [q for node, guard in guards.items() for q in guard.inspect(guard.broadcast(own[node]), received)]
    answers = [answer for guard in guards.values() for answer in guard.answer(questions)]
    review = guards["cuda"].review(answers)
    assert len(answers) == len(questions)
    assert set(review.verdicts) == set(graph)
    assert {value.device.type for value in review.state.values()} == {state_device}


@pytest.mark.parametrize("state_device", ["cpu", "cuda"])
def test_contrast_detects_backdoor_and_repairs_after_eviction(state_device):
    (x, y), model = load_fashion(), get_trained_cnn().cuda()
    guard, before = Guard(model, probes=x[:128], seed=0), move_state("cpu", model.state_dict())
    shards = torch.arange(128, 3728).view(6, -1)
    replies = {
        client: train_copy(get_trained_cnn(), x[rows], y[rows], epochs=2, lr=0.01, target=2 if client == 0 else None)
        for client, rows in enumerate(shards)
    }
    guard.broadcast(move_state(state_device, before))
    review = guard.review(replies)
    assert {v.client: v.target for v in review.verdicts.values() if not v.accepted} == {0: 2}
    assert_same_state(move_state("cpu", model.state_dict()), before)
    guard.evict(1)
    guard.broadcast(review.state)
    assert all(value.isfinite().all() for value in guard.review(replies).state.values())


@pytest.mark.parametrize("rank", [None, 2])
def test_pretrained_model_trains_under_guard(rank, tmp_path):
    pytest.importorskip("timm")
    pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "model")
    model = {"name": "pretrained", "pretrained": str(tmp_path / "model"), "rank": rank, "size": 12}
    result = run_experiment(small(device="cuda", model=model, rounds=2, defence__name="contrast"), tmp_path / "out")
    assert (result["poisoned"], result["honest"]) == (2, 6)
