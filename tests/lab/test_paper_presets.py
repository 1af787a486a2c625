import numpy as np
import pytest
import torch

from fedward.data import DATASETS
from fedward.data.dataset import Dataset, Examples
from fedward.lab.config.plugins import build_defences
from fedward.lab.execution.runner import build_simulation
from fedward.lab.experiment_file import PRESETS, get_preset_summary, read_experiment
from fedward.lab.models.builder import build_model
from fedward.lab.simulation import context, datasets

PARAMETERS = {
    "indicator-cifar10": 2_797_610,
    "indicator-cifar100": 2_820_740,
    "indicator-emnist": 2_797_034,
    "argus-cifar10": 4_911_754,
    "argus-femnist": 1_689_534,
    "argus-tiny-imagenet": 11_271_432,
}
SHORT = ["rounds=1", "pretrain.rounds=0", "attack.start=1", "training.steps=1", "training.batch_size=2"]
SHORT += ["clients.count=2", "clients.min_size=2", "attack.count=1", "attack.share=0.5", "attack.epochs=null"]


def make_synthetic_dataset(name, path, **options):
    """Return noise with the shape, classes and statistics of a named dataset."""
    published, rng = DATASETS.load(name), torch.Generator().manual_seed(0)
    x = torch.randint(256, (42, *published.shape), generator=rng, dtype=torch.uint8)
    examples = Examples(x, torch.arange(42) % 2, groups=torch.arange(42) % 5)
    return Dataset(examples[:40], examples[40:], published.classes, *published.statistics)


@pytest.fixture
def _synthetic_data(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", make_synthetic_dataset)
    context.clear_contexts()
    yield
    context.clear_contexts()


@pytest.mark.usefixtures("_synthetic_data")
@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.slow
def test_shortened_round_runs_on_paper_model(name, tmp_path):
    if name.startswith("indicator"):
        ood = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
        np.savez(tmp_path / "ood.npz", x=ood)
        changes = ["clients.per_round=2", f"defence.ood={tmp_path / 'ood.npz'}", "defence.passes=1"]
    else:
        changes = ["graph.degree=1", "defence.probes=2", "defence.steps=0", "defence.max_sources=1"]
        changes += ["defence.batch_size=1", "defence.test_size=1"]
    if name in ("indicator-cifar100", "argus-tiny-imagenet"):
        changes += ["data.classes=[0,1,2,3,4,5,6,7]"]  # both defences' work grows with the labels
    experiment = read_experiment(name, [*SHORT, *changes])
    start = context.get_context(experiment).make_model().state_dict()
    simulation = build_simulation(experiment, start)
    record = simulation.run_round()
    assert sum(verdict["poisoned"] for verdict in record["verdicts"]) == 1
    assert all(verdict["score"] is not None for verdict in record["verdicts"])
    assert all(tensor.isfinite().all() for tensor in simulation.get_final_model().values())
    published = DATASETS.load(experiment.data.name)
    model = build_model(experiment.model.name, published.shape, len(published.classes), **experiment.model.options)
    assert sum(weight.numel() for weight in model.parameters()) == PARAMETERS[name]


def test_every_paper_preset_is_tested_and_has_summary():
    assert {name for name in PRESETS if name.startswith(("indicator-", "argus-"))} == set(PARAMETERS)
    assert all(get_preset_summary(name).endswith("For a GPU.") for name in PARAMETERS)


def test_learning_rate_schedules_match_papers():
    indicator, argus = read_experiment("indicator-cifar10").training, read_experiment("argus-tiny-imagenet").training
    assert [indicator.get_learning_rate(round, 1460) for round in (1, 1201, 2400)] == pytest.approx([0.1, 0.05, 0.01])
    assert [argus.get_learning_rate(round, 160) for round in (1, 101, 201)] == pytest.approx([0.1, 0.0505, 0.001])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("argus-cifar10", (0.1, 1, 50)), ("argus-femnist", (0.1, 1, 0)), ("argus-tiny-imagenet", (0.25, 2, 50))],
)
def test_baseline_settings_depend_on_dataset(name, expected):
    p2pcd, badfl = build_defences(experiment := read_experiment(name, ["defence.name=p2pcd+badfl"]))
    assert (p2pcd.neighbour_bound, p2pcd.own_bound, p2pcd.agreement_rounds) == expected
    assert badfl.lr == experiment.training.lr


def test_tiny_imagenet_scan_settings_match_authors():
    (argus,) = build_defences(experiment := read_experiment("argus-tiny-imagenet"))
    assert (argus.steps, argus.max_sources, experiment.probes, argus.similarity) == (3, 10, 400, 0.15)
