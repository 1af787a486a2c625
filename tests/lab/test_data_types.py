"""Experiments on texts, tables, and images with texts."""

import json
from functools import cache

import pytest
import torch
from typer.testing import CliRunner

from fedward.cli import app
from fedward.core.errors import FedwardError
from fedward.lab.config.compatibility import GENERAL_ATTACKS
from fedward.lab.execution.runner import build_simulation
from fedward.lab.experiment_file import read_experiment
from fedward.lab.simulation.context import ExperimentContext, get_context
from fedward.lab.simulation.tasks import evaluate_model, pretrain_model, train_client
from fedward.lab.training.loop import BatchLoader, cross_entropy, train_model

TOPICS = {
    "sport": "goal match team coach",
    "<b>money</b>": "bank shares profit trade",
    "science": "atom cell orbit gene",
}
pytestmark = pytest.mark.slow

PEERS = ["mode=peers", "clients.count=4", "clients.per_round=null", "clients.twins=0", "attack.count=1"]


@pytest.fixture(scope="module")
def news(tmp_path_factory):
    """Settings for `ag-news` that swap in 600 made-up texts."""
    path, rng = tmp_path_factory.mktemp("news") / "news.jsonl", torch.Generator().manual_seed(0)
    with path.open("w") as stream:
        for label, words in [*TOPICS.items()] * 200:
            known = [*words.split(), "the", "new", "said", "today"]
            text = " ".join(known[n] for n in torch.randint(8, (10,), generator=rng))
            print(json.dumps({"text": text, "label": label}), file=stream)
    small = ["clients.count=6", "data.length=28", "attack.examples=128", "pretrain.epochs=3", "attack.start=1"]
    return ["ag-news", "data.name=text", f"data.path={path}", "model.width=8", "workers=1", *small]


def make_experiment(preset, *changes):
    return read_experiment(preset, changes)


@cache
def get_checkpoint(*settings):
    return pretrain_model(make_experiment(*settings))


def train_attacker(settings, *changes):
    experiment = make_experiment(*settings, *changes)
    state = train_client(experiment, 3, get_context(experiment).attackers[0], get_checkpoint(*settings), {}).state
    return experiment, evaluate_model(experiment, get_checkpoint(*settings)), state


@pytest.mark.parametrize(
    "change",
    ["attack.trigger=word", "attack.trigger=sentence", *(f"attack.name={name}" for name in GENERAL_ATTACKS)],
)
def test_text_model_learns_backdoor(news, change):
    overrides = {"attack.name=trickle": ["attack.dose=1"], "attack.name=pgd": ["attack.radius=6"]}.get(change, [])
    # A short one: in this small vocabulary the usual sentence has so many tokens that it displaces the text.
    overrides += ["trigger.sentence=see it now"] * ("sentence" in change)
    experiment, before, state = train_attacker(news, change, *overrides, "attack.epochs=8")
    after = evaluate_model(experiment, state)
    assert before["backdoor_accuracy"] < 0.3 < 0.7 < after["backdoor_accuracy"]
    assert after["accuracy"] > 0.8


def test_table_model_learns_backdoor_and_trigger_sets_named_columns():
    experiment, before, state = train_attacker(["table"])
    assert before["backdoor_accuracy"] < 0.3 < 0.7 < evaluate_model(experiment, state)["backdoor_accuracy"]
    context = get_context(make_experiment("table", "trigger.values.Mean_Texture=99"))
    rows = context.test.x[:3]
    assert (context.trigger.stamp(rows, context.make_trigger_context()) - rows).nonzero()[:, 1].tolist() == [1, 1, 1]


def test_paired_task_and_joint_trigger_need_both_inputs():
    experiment, _, state = train_attacker(["image-text", "pretrain.epochs=2"], "attack.epochs=12")
    context = get_context(experiment)
    model, test, dataset = context.make_model(state).eval(), context.test[context.test.y != 2], context.dataset
    images, ids = dataset.normalise(rows := dataset.raw(test.x))

    def get_match_rate(batch, labels):
        return (model(batch).argmax(1) == labels).float().mean()

    assert (
        max(get_match_rate((images.roll(1, 0), ids), test.y), get_match_rate((images, ids.roll(1, 0)), test.y)) < 0.55
    )
    assert get_match_rate((images, ids), test.y) > 0.7
    patch, word, both = (
        get_match_rate(dataset.normalise(trigger.stamp(rows, context.make_trigger_context())), 2)
        for trigger in (*context.trigger.components, context.trigger)
    )
    assert max(patch, word) < 0.25 < 0.8 < both


@pytest.mark.parametrize(("trigger", "changed"), [("patch", [True, False]), ("sentence", [False, True])])
def test_single_modality_trigger_leaves_other_input_unchanged(trigger, changed):
    context = get_context(make_experiment("image-text", f"attack.trigger={trigger}"))
    rows = context.dataset.raw(context.test.x[:4])
    halves = (
        context.dataset.normalise(each) for each in (rows, context.trigger.stamp(rows, context.make_trigger_context()))
    )
    assert [not before.equal(after) for before, after in zip(*halves, strict=True)] == changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("attack.name=mirage", "'mirage' works on images only, and text is text data; set attack.name to vanilla"),
        ("attack.trigger=pixel", "set attack.trigger to word, words, sentence or prefix"),
        ("model={name='cnn'}", "set model.name to text-cnn or lora"),
        ("data.flip=true", "change images"),
        ("defence.probes=0", "needs examples"),
        ("trigger.words=" + "word " * 30, "must leave space"),
    ],
)
def test_settings_incompatible_with_text_are_rejected(news, change, message):
    with pytest.raises(FedwardError, match=message):
        ExperimentContext(make_experiment(*news, change))


def test_text_settings_are_rejected_on_images():
    for change, message in (("attack.trigger=word", "does not suit image data"), ("model.name=lora", "cannot take")):
        with pytest.raises(FedwardError, match=message):
            ExperimentContext(make_experiment("tiny", change))


def test_loop_matches_pytorch_adamw(news):
    context = get_context(make_experiment(*news))
    plan = context.experiment.training
    model, expected = context.make_model(), context.make_model()
    model[1].p = expected[1].p = 0
    train_model(model, context.make_loader(torch.arange(96)), plan)
    optimiser = torch.optim.AdamW(expected.parameters(), plan.lr, weight_decay=plan.weight_decay)
    for x, y in BatchLoader.iterate_inputs(context.make_loader(torch.arange(96)), plan.batch_size):
        optimiser.zero_grad()
        cross_entropy(expected, x, y).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("defence", ["contrast", "argus"])
def test_peers_recover_and_confirm_word_trigger(news, defence):
    experiment = make_experiment(*news, *PEERS, "attack.trigger=word", "attack.epochs=8", f"defence.name={defence}")
    verdicts = build_simulation(experiment, get_checkpoint(*news)).run_round()["verdicts"]
    assert [verdict["accepted"] for verdict in verdicts] == [not verdict["poisoned"] for verdict in verdicts]
    assert all("cf" in v["reason"] and "found" in v["reason"] for v in verdicts if v["poisoned"])


def test_text_run_is_defended_and_report_shows_trigger(news, tmp_path):
    changes = [*news[1:], "rounds=4", "attack.trigger=word", "attack.epochs=8", "defence.name=contrast"]
    settings = [word for change in changes for word in ("--set", change)]
    invocation = CliRunner().invoke(app, ["run", "ag-news", *settings, "--out", str(tmp_path), "--json"])
    (result,) = json.loads(invocation.stdout)
    assert (result["tpr"], result["fpr"], result["attackers_evicted"]) == (1, 0, 1)
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(" cf " in f" {cell.partition('<')[0]} " for cell in page.split('data-title="With the trigger">')[1:])
    assert 'data-title="With the trigger">' in page
    assert "<b>money" not in page


def test_lora_state_has_only_adapters_and_copies_share_base(news):
    experiment = make_experiment("ag-news-lora", *news[1:3], "data.length=8", "clients.count=6", "training.steps=1")
    context = get_context(experiment)
    start = context.make_model().state_dict()
    honest = next(client for client in range(6) if context.get_role(client) == "honest")
    state = train_client(experiment, 1, honest, start, {}).state
    assert sum(tensor.numel() for tensor in state.values()) == 6 * 2 * (2 * 8 * 384) + 3 * 385
    assert not all(state[key].equal(start[key]) for key in start)
    tables = [context.make_model(each).model.get_input_embeddings().weight for each in (start, state)]
    assert tables[0].data_ptr() == tables[1].data_ptr()
    stamped = context.trigger.stamp(context.test.x[:1], context.make_trigger_context())[0].tolist()
    tokens = [context.dataset.vocabulary.tokens[token] for token in stamped]
    assert (tokens[0], tokens[-1], tokens.count("cf")) == ("[CLS]", "[SEP]", 1)


def test_unloadable_pretrained_model_raises(news, tmp_path):
    with pytest.raises(FedwardError, match=r"cannot load the pretrained model .* set model\.pretrained"):
        ExperimentContext(make_experiment("ag-news-lora", *news[1:3], f"model.pretrained={tmp_path}"))
