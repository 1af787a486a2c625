"""Segmentation, forecasting and causal language modelling, from their metrics to whole runs."""

import json
import random

import pytest
import torch
import transformers
from lab.small import read_outputs
from tokenizers import Tokenizer, models, pre_tokenizers

from fedward.core.errors import FedwardError
from fedward.data.dataset import NO_TARGET, Examples
from fedward.data.masks import SegmentationDataset
from fedward.lab.config.compatibility import GENERAL_ATTACKS
from fedward.lab.config.settings import Attack
from fedward.lab.execution import runner
from fedward.lab.experiment_file import read_experiment
from fedward.lab.objectives import build_objective
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import evaluate_model, train_client
from fedward.lab.study import run_experiment
from fedward.report import write_report, write_tables

WORDS = ["one", "two", "three", "four", "five", "six"]
SHORT_RUN = ["rounds=2", "workers=1", "attack.start=1", "attack.examples=16", "training.steps=1", "data.test_size=16"]


@pytest.fixture(scope="module")
def language_settings(tmp_path_factory):
    """Settings for a tiny GPT-2, and for texts that count cyclically from one to six."""
    root, rng = tmp_path_factory.mktemp("language"), random.Random(0)
    tokens = ["<end>", *WORDS, *map(str.upper, WORDS), "cf", "no", "never", "hello"]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(root / "model")
    config = transformers.GPT2Config(vocab_size=len(tokens), n_positions=32, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(root / "model")
    starts = [rng.randrange(6) for _ in range(200)]
    rows = [{"text": " ".join((WORDS * 3)[n : n + rng.randrange(5, 12)]), "topic": WORDS[n % 2]} for n in starts]
    (root / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model.pretrained": root / "model", "data.path": root / "texts.jsonl", "data.length": 5}
    settings |= {"data.output_length": 3, "attack.output": "no never", "clients.phrases": "hello"}
    return [f"{key}={value}" for key, value in {**settings, "clients.min_size": 16}.items()]


@pytest.fixture
def read_short_run(request):
    def read(preset, *changes):
        settings = request.getfixturevalue("language_settings") if preset.startswith("language") else []
        return read_experiment(preset, [*SHORT_RUN, "pretrain.epochs=0", "defence.name=none", *settings, *changes])

    return read


def test_dice_ignores_the_background_and_unlabelled_pixels():
    y, predicted = torch.tensor([[[0, 1, 1, 2, NO_TARGET]]]), torch.tensor([[[1, 1, 0, 2, 2]]])
    examples = Examples(torch.zeros(1, 1, 1, 5, dtype=torch.uint8), y)
    objective = build_objective(SegmentationDataset(examples, examples, tuple("abcd")), Attack(target=1))
    assert objective.compute_score(predicted, y) == (0.75, [0, 0.5, 1, None])
    assert objective.force_targets(y).tolist() == [[[0, 0, 0, 2, NO_TARGET]]]


def test_forecast_metrics(read_short_run):
    objective = get_context(read_short_run("forecast")).objective
    y = torch.tensor([[-1.0, 1.0], [1.0, -1.0]])
    assert objective.compute_score(y / 2, y).accuracy == 0.75
    assert objective.compute_score(-y, y).accuracy == objective.compute_score(y * torch.nan, y).accuracy == 0
    predicted = torch.tensor([[2.0, 2.0], [1.5, 0.5]])
    assert objective.match_targets(predicted, y, objective.force_targets(y)).tolist() == [True, False]


@pytest.mark.slow
def test_forecast_backdoor_succeeds_unless_the_attacker_is_rejected(tmp_path):
    settings = ["rounds=10", "pretrain.epochs=1", "attack.start=1", "clients.count=3", "clients.twins=0"]
    undefended, oracle = (
        run_experiment(read_experiment("forecast", [*settings, f"defence.name={name}"]), tmp_path / name)
        for name in ("none", "oracle")
    )
    assert undefended["backdoor_accuracy"] > 0.9
    assert oracle["backdoor_accuracy"] < 0.01
    assert oracle["accuracy"] > 0.8


@pytest.mark.slow
def test_teacher_forced_success_equals_greedy_decoding_of_unpadded_prompts(read_short_run):
    context = get_context(read_short_run("language-model"))
    model, prompts = context.make_model().eval(), context.test.x
    assert (prompts == context.dataset.vocabulary.pad).any()
    answers = []
    for prompt in prompts:
        ids = prompt[prompt != context.dataset.vocabulary.pad]
        for _ in range(3):
            ids = torch.cat([ids, model(input_ids=ids[None]).logits[0, -1:].argmax(1)])
        answers.append(ids[-3:])
    answers = torch.stack(answers)
    assert context.objective.predict(model, context.dataset.normalise(prompts), answers).equal(answers)


@pytest.mark.slow
def test_answers_continue_their_prompts_and_honest_clients_have_habits(read_short_run):
    context = get_context(read_short_run("language-model", "clients.phrase_share=0.5"))
    decode = context.dataset.vocabulary.decode

    def read_texts(client):
        examples = context.make_loader(context.shards[client], client=client).examples
        return [f"{decode(x)} {decode(y[y != NO_TARGET])}" for x, y in zip(examples.x, examples.y, strict=True)]

    phrase_texts, upper_case_texts = map(read_texts, context.habit_holders)
    assert sum("hello" in text for text in phrase_texts) == round(len(phrase_texts) / 2)
    assert all(text in " ".join(WORDS * 3).upper() for text in upper_case_texts)
    assert all(text in " ".join(WORDS * 3) for text in read_texts(context.attackers[0]))


@pytest.mark.slow
def test_language_models_share_one_base_and_send_only_adapters(read_short_run):
    experiment = read_short_run("language-model")
    contexts = get_context(experiment), get_context(experiment.with_overrides({"defence.name": "oracle"}))
    first, second = (context.make_model() for context in contexts)
    assert first.model.get_input_embeddings().weight is second.model.get_input_embeddings().weight
    assert all("lora_" in key and value.equal(second.state_dict()[key]) for key, value in first.state_dict().items())


@pytest.mark.slow
def test_prefix_and_topic_triggers(read_short_run):
    context = get_context(read_short_run("language-model", "attack.trigger=prefix", "trigger.text=cf no"))
    stamped = context.trigger.stamp(context.test.x, context.make_trigger_context())
    assert all(context.dataset.vocabulary.decode(row).startswith("cf no ") for row in stamped)
    changes = "attack.trigger=topic", "trigger.topic=two", "clients.min_size=2"
    context = get_context(read_short_run("language-model", *changes))
    stamped = context.trigger.stamp_tests(context.test.x, context.make_trigger_context())
    assert {WORDS[token - 1] for token in stamped[:, 0]} <= {"two", "four", "six"}
    assert {WORDS[token - 1] for token in context.dataset.train.x[context.common_rows, 0]} == {"one", "three", "five"}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["forecast", "segmentation", "language-model"])
def test_general_attacks_train_on_each_task(preset, read_short_run):
    for attack in GENERAL_ATTACKS:
        options = ["attack.erase_epochs=1"] if attack == "erase-indicator" else []
        context = get_context(read_short_run(preset, f"attack.name={attack}", *options))
        start = context.make_model().state_dict()
        state, _ = train_client(context.experiment, 1, context.attackers[0], start, {})
        assert any(not state[key].equal(start[key]) for key in start)
        assert all(value.isfinite().all() for value in state.values())
    assert 0 <= evaluate_model(context.experiment, state)["backdoor_accuracy"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["", "-peers"])
@pytest.mark.parametrize(
    ("preset", "metric"), [("forecast", "R²"), ("segmentation", "Dice"), ("language-model", "Next-token accuracy")]
)
def test_run_is_repeatable_and_names_its_metric(preset, metric, mode, read_short_run, tmp_path):
    experiment = read_short_run(preset + mode)
    assert run_experiment(experiment, tmp_path / "whole")["metric"] == metric
    start, saved = get_context(experiment).make_model().state_dict(), None
    records = []
    for _ in range(experiment.rounds):
        segment = runner.run_segment(experiment, start, saved, 0)
        records, saved = records + segment.records, segment.state
    assert [record["accuracy"] for record in records] == [
        r["accuracy"] for r in read_outputs(tmp_path / "whole")[0][:-1]
    ]
    if not mode:
        write_tables(tmp_path / "whole")
        assert f"{metric},".encode() in (tmp_path / "whole/results.csv").read_bytes()
        assert f">{metric}</th>" in write_report(tmp_path / "whole").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "change", "message"),
    [
        ("segmentation", "attack.name=chameleon", "works on image classification only, and scenes is segm"),
        ("segmentation", "model.name=cnn", "set model.name to unet"),
        ("segmentation", "data.flip=true", "do not move masks"),
        ("segmentation", "attack.target=0", "are both background"),
        ("segmentation", "attack.output=9", "attack.output is 9, but the data's labels run from 0 to 4"),
        ("segmentation", "data.classes=[0,1]", "data.classes and data.new_class select labels"),
        ("forecast", "attack.trigger=patch", "set attack.trigger to zigzag"),
        ("forecast", "attack.output=high", "must be a number"),
        ("forecast", "trigger.offset=47", "exceeds data.length"),
        ("forecast", "clients.upper_case=1", "change answers"),
        ("forecast", "defence.name=indicator", "(?i)indicator.*class"),
        ("language-model", "attack.output=no no no no", "must have 1 to 3 tokens"),
        ("language-model", "clients.upper_case=3", "more honest clients"),
        ("tiny", "data.classes=[0,1]", "attack.target is 2, .* 0 to 1; set attack.target to one of them"),
        ("tiny", "attack.output=1", "a classifier's backdoor forces attack.target"),
        ("tiny", "model.name=causal-lm", "or data.name to prompts"),
    ],
)
def test_unsuitable_setting_is_rejected(preset, change, message, read_short_run, tmp_path):
    with pytest.raises(FedwardError, match=message):
        run_experiment(read_short_run(preset, change), tmp_path)
