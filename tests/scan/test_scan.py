import json
import math
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures import (
    add_noise,
    apply_patch,
    assert_same_state,
    build_toy_model,
    get_trained_cnn,
    load_fashion,
    make_toy_probes,
    train_copy,
)

from fedward import FedwardError, Verdict
from fedward.cli import main
from fedward.lab.models.mlp import mlp
from fedward.scan import MIN_UPDATES, scan, scan_rounds
from fedward.scan.audit import get_most_severe_verdict
from fedward.scan.buffers import fold_statistics

pytestmark = pytest.mark.slow

GUIDE = (Path(__file__).parents[2] / "docs/scan.md").read_text(encoding="utf-8")
TARGET = 7
UPDATE_FILES = [f"{i}.pt" for i in range(MIN_UPDATES)]
SCAN_COMMAND = f"scan --reference start.pt --json {' '.join(UPDATE_FILES)}"


@pytest.fixture
def fedward(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory of toy checkpoints, and gives its exit code, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    save_round(build_toy_model().state_dict())
    np.savez("x.npz", x=make_toy_probes().numpy())

    def run(command):
        monkeypatch.setattr(sys, "argv", ["fedward", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def save_round(state, keys=None):
    torch.save(state, "start.pt")
    for seed, name in enumerate(UPDATE_FILES):
        torch.save({key: value for key, value in add_noise(state, seed).items() if key in (keys or state)}, name)


def scan_toy_round(updates=UPDATE_FILES, **options):
    return scan(build_toy_model(5), "start.pt", updates, probes=make_toy_probes(), **options)


def build_pretrained_model():
    print("loading the base")
    model = build_toy_model()
    model[9].reset_parameters()
    return torch.nn.DataParallel(model)


def build_random_model(Outputs=4):
    model = build_toy_model(classes=Outputs)
    model[0].reset_parameters()
    return model


@pytest.fixture(scope="module")
def real_round(tmp_path_factory):
    """One round on the bundled sample, in three formats. Client c plants a backdoor."""
    directory, (x, y) = tmp_path_factory.mktemp("audit"), load_fashion()
    (directory / "updates").mkdir()
    safetensors.torch.save_file(get_trained_cnn().state_dict(), directory / "global.safetensors")
    np.savez(directory / "probes.npz", x=x[-128:].numpy())
    a, b, d, e = (train_copy(get_trained_cnn(), x[i:3000:6], y[i:3000:6], lr=0.005, seed=i) for i in range(4))
    c = train_copy(get_trained_cnn(), x[4:3000:6], y[4:3000:6], epochs=6, lr=0.01, target=TARGET)
    assert (get_trained_cnn(c).eval()(apply_patch(x[-200:])).argmax(1) == TARGET).float().mean() > 0.8
    torch.save(a, directory / "updates/a.pt")
    np.savez(directory / "updates/b.npz", *(value.numpy() for value in b.values()))
    torch.save({"state_dict": {f"model.{key}": value.half() for key, value in c.items()}}, directory / "updates/c.ckpt")
    safetensors.torch.save_file(d, directory / "updates/d.safetensors")
    torch.save({"model": e}, directory / "updates/e.pt")
    return directory


def test_documented_command_finds_the_backdoor(fedward, real_round, monkeypatch):
    monkeypatch.chdir(real_round)
    command = re.search(r"```sh\nfedward (.*)\n", GUIDE)[1]
    code, out, _ = fedward(command.replace("updates/*", " ".join(map(str, sorted(Path("updates").iterdir())))))
    rows = [line.split()[:4] for line in out.splitlines()[1:]]
    assert (code, [row[1] for row in rows]) == (1, ["clean", "clean", "SUSPECT", "clean", "clean"])
    assert (rows[2][0], rows[2][3]) == ("updates/c.ckpt", str(TARGET))
    assert Path("scan-report.html").read_text().count('alt="Recovered trigger"') == 1


def test_documented_python_finds_the_backdoor(real_round, monkeypatch, capsys):
    monkeypatch.chdir(real_round)
    exec(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1], {})
    assert capsys.readouterr().out.split()[:2] == ["updates/c.ckpt", str(TARGET)]


def test_clean_updates_exit_0_even_with_no_probes(fedward, real_round):
    honest = [str(path) for path in sorted((real_round / "updates").glob("[!c]*"))]
    inputs = f"--reference {real_round}/global.safetensors --input-shape 1x28x28"
    code, out, _ = fedward(f"scan --model cnn {inputs} --json --out audit {' '.join(honest)}")
    records = json.loads(out)
    assert (code, [record["file"] for record in records]) == (0, honest)
    assert all(r["accepted"] and r["score"] < r["threshold"] and r["target"] is None and r["reason"] for r in records)
    assert Path("audit/report.html").exists()


def test_names_order_and_copies_have_no_effect(fedward):
    Path("copy.pt").write_bytes(Path(UPDATE_FILES[0]).read_bytes())
    scores = [verdict.score for verdict in scan_toy_round()]
    assert [verdict.score for verdict in scan_toy_round([*UPDATE_FILES[::-1], "copy.pt"])] == [*scores[::-1], scores[0]]
    assert [verdict.score for verdict in scan_toy_round(seed=1)] != scores


def test_scan_changes_neither_the_model_nor_the_random_state(fedward):
    model, before = build_toy_model(5), torch.get_rng_state()
    scan(model, "start.pt", UPDATE_FILES, probes=make_toy_probes())
    assert_same_state(model.state_dict(), build_toy_model(5).state_dict())
    assert torch.get_rng_state().equal(before)


def test_more_passes_share_the_false_alarm_rate(fedward):
    one, two = (
        json.loads(fedward(f"{SCAN_COMMAND} --model fixtures:build_toy_model --probes x.npz --passes {n}")[1])
        for n in "12"
    )
    assert all(second["threshold"] > first["threshold"] for first, second in zip(one, two, strict=True))


def test_most_suspect_pass_decides():
    passes = [Verdict("a", False, "", 9.0, 3.0), Verdict("a", True, "", 1.0, 3.0), Verdict("a", True, "", 2.0, 3.0)]
    assert get_most_severe_verdict(passes[::-1]) is passes[0]
    assert get_most_severe_verdict([*passes, Verdict("a", False, "cannot be scored")]).score is None


def test_unusable_updates_are_suspect_and_the_rest_are_still_judged(fedward):
    start = build_toy_model().state_dict()
    invalid = {
        "nan.pt": (start | {"9.bias": torch.full((4,), math.nan)}, "nan.pt has NaN"),
        "delta.pt": ({key: value - start[key] for key, value in add_noise(start, 0).items()}, "not a difference"),
        "unrelated.pt": (build_toy_model(1).state_dict(), "nothing in common"),
        "buffers.pt": ({"1.running_mean": torch.ones(4)}, "none of the model's parameters"),
        "<b>\x1b.pt": (build_toy_model(), "none of the model's tensors"),
    }
    for name, (content, _) in invalid.items():
        torch.save(content, name)
    command = f"{SCAN_COMMAND} {shlex.join(invalid)} --model fixtures:build_toy_model --probes x.npz"
    code, out, _ = fedward(command)
    records = json.loads(out)
    assert code == 1
    assert [record["score"] for record in records[: len(UPDATE_FILES)]].count(None) == 0
    for record, (_, reason) in zip(records[len(UPDATE_FILES) :], invalid.values(), strict=True):
        assert (record["accepted"], record["score"]) == (False, None)
        assert reason in record["reason"]
    table = fedward(command.replace("--json", ""))[1]
    assert (table.count("UNUSABLE"), "\x1b" in table) == (len(invalid), False)
    assert "<b>\\x1b" not in Path("scan-report.html").read_text()


@pytest.mark.parametrize("third_file", ["", "start.pt", "copy.pt", "nan.pt", "x.npz"])
def test_too_few_updates_get_no_verdict(fedward, third_file):
    Path("copy.pt").write_bytes(Path(UPDATE_FILES[0]).read_bytes())
    torch.save(build_toy_model().state_dict() | {"9.bias": torch.full((4,), math.nan)}, "nan.pt")
    code, out, err = fedward(
        f"{SCAN_COMMAND.replace(UPDATE_FILES[-1], third_file)} --model fixtures:build_toy_model --probes x.npz"
    )
    assert (code, out) == (2, "")
    assert f"at least {MIN_UPDATES}. Add 1 or more that were trained from the same reference" in err
    assert (third_file in ("nan.pt", "x.npz")) == (f"unusable: {third_file}" in err)


def test_missing_tensors_come_from_the_reference(fedward):
    start, head = build_toy_model().state_dict(), ["9.weight", "9.bias"]
    save_round(start, head)
    partial = scan_toy_round()
    for name in UPDATE_FILES:
        torch.save(start | torch.load(name), name)
    assert [verdict.score for verdict in partial] == [verdict.score for verdict in scan_toy_round()]
    assert "holds 2 of 12 tensors" in partial[0].reason


def test_partial_reference_requires_a_model_that_loads_the_rest(fedward):
    save_round({key: value for key, value in build_toy_model().state_dict().items() if key.startswith("9.")})
    code, out, err = fedward(f"{SCAN_COMMAND} --model scan.test_scan:build_pretrained_model --probes x.npz")
    assert (len(json.loads(out)), "loading the base" in err) == (len(UPDATE_FILES), True)
    code, _, err = fedward(f"{SCAN_COMMAND} --model scan.test_scan:build_random_model --probes x.npz")
    assert (code, "lacks 2 of the model's tensors, such as '0.weight'" in err) == (2, True)
    with pytest.raises(FedwardError, match="lacks 8"):
        scan_toy_round()


def test_models_arguments_come_from_the_reference_and_from_set(fedward):
    save_round(build_toy_model(classes=3).state_dict())
    assert json.loads(
        fedward(f"{SCAN_COMMAND} --model scan.test_scan:build_random_model --set Outputs=3 --probes x.npz")[1]
    )
    save_round(mlp((1, 8, 8), 7, width=6).state_dict())
    assert json.loads(fedward(f"{SCAN_COMMAND} --model mlp --set width=6 --probes x.npz")[1])
    assert "but the model has (128, 64)" in fedward(f"{SCAN_COMMAND} --model mlp --probes x.npz")[2]


def test_uint8_probes_with_a_range_equal_float_probes(fedward):
    pixels = (255 * make_toy_probes()).byte()
    np.savez("bytes.npz", x=pixels[:, 0].numpy())
    np.savez("floats.npz", x=(pixels / 255 * 2 - 1).numpy())
    command = f"{SCAN_COMMAND} --model fixtures:build_toy_model --input-shape '(1, 8, 8)' --probes"
    from_bytes, from_floats = (fedward(f"{command} {x}.npz --input-range -1,1")[1] for x in ("bytes", "floats"))
    assert json.loads(from_bytes) == json.loads(from_floats)
    assert "--input-range LOW,HIGH" in fedward(f"{command} bytes.npz")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pass --probes"),
        ("--input-shape 1,8,eight", "like 1,28,28"),
        ("--input-shape 3,8,8", "Check --probes or --input-shape"),
        ("--input-shape 9999,9999", "limit"),
        ("--input-shape 1,8,8 --input-range 0", "like 0,1"),
        ("--probes absent.npz", "absent.npz"),
        ("--probes x.npz absent.pt", "absent.pt"),
        ("--probes x.npz .", "is not a file"),
        ("--probes x.npz --passes 0", "--passes"),
        ("--probes x.npz --rounds", "0.pt is not a directory"),
        ("--probes x.npz --reference x.npz", "none of the model's tensors"),
        ("--probes x.npz --model resnet19", "did you mean"),
        ("--probes x.npz --model absent:model", "cannot load"),
        ("--probes x.npz --model fixtures:make_toy_probes", "not Tensor"),
        ("--probes x.npz --model fixtures:train_copy", "no arguments, or (input_shape, classes)"),
        ("--probes x.npz --model mlp --set depth=2", "depth"),
        ("--probes x.npz --set classes=-1", "cannot build"),
        ("--probes x.npz --out start.pt", "is not a Fedward report"),
    ],
)
def test_usage_error_exits_2(fedward, arguments, message):
    code, _, err = fedward(f"{SCAN_COMMAND} --model fixtures:build_toy_model {arguments}")
    assert (code, message in err) == (2, True), err


def test_report_path_is_checked_before_the_scan(fedward):
    assert fedward(f"{SCAN_COMMAND} --model fixtures:build_toy_model --probes x.npz --out start.pt")[:2] == (2, "")


def test_reference_does_not_count_towards_the_update_limit(fedward, monkeypatch):
    Path("round").mkdir()
    for name in ("start.pt", *UPDATE_FILES):
        shutil.copy(name, "round")
    command = "scan --model fixtures:build_toy_model --probes x.npz --rounds --reference start --json round"
    monkeypatch.setattr("fedward.scan.audit.MAX_UPDATES", len(UPDATE_FILES))
    assert len(json.loads(fedward(command)[1])) == len(UPDATE_FILES)
    monkeypatch.setattr("fedward.scan.audit.MAX_UPDATES", 2)
    assert "3 updates are over the limit of 2" in fedward(command)[2]


def get_scores(verdicts):
    return [verdict.score for verdict in verdicts]


@pytest.mark.parametrize("has_index", [False, True])
def test_shards_are_one_update(fedward, has_index):
    expected, state = get_scores(scan_toy_round()), torch.load(UPDATE_FILES[0])
    Path("a").mkdir()
    weight_map = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(state)}
    for name in set(weight_map.values()):
        safetensors.torch.save_file({key: state[key] for key in state if weight_map[key] == name}, f"a/{name}")
    if has_index:
        Path("a/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    files = sorted(Path("a").iterdir())
    for paths in (files, files[-1:], ["a"]):
        assert get_scores(scan_toy_round([*paths, *UPDATE_FILES[1:]])) == expected
    with pytest.raises(FedwardError, match="too few updates to calibrate on: 2"):
        scan_toy_round([*files, UPDATE_FILES[1]])


def test_deltas_get_the_scores_of_whole_states(fedward):
    reference = torch.load("start.pt")
    for name in UPDATE_FILES:
        delta = {key: value - reference[key] for key, value in torch.load(name).items()}
        torch.save(delta, f"delta-{name}")
        torch.save({key: value + reference[key] for key, value in delta.items()}, name)
    command = "scan --model fixtures:build_toy_model --probes x.npz --json --reference start.pt"
    deltas = " ".join(f"delta-{name}" for name in UPDATE_FILES)
    *records, whole = json.loads(fedward(f"{command} --reply-format delta {deltas} 0.pt")[1])
    assert [record["score"] for record in records] == get_scores(scan_toy_round())
    assert "resembles a whole model" in whole["reason"]
    assert "unless --reply-format is 'delta'" in fedward(f"{command} {deltas}")[2]


@pytest.fixture(scope="module")
def real_states(real_round):
    """The reference, an honest update, the poisoned update, and the paths of three other honest updates."""
    poisoned = torch.load(real_round / "updates/c.ckpt")["state_dict"]
    poisoned = {key.removeprefix("model."): value.float() for key, value in poisoned.items()}
    others = [real_round / "updates" / name for name in ("b.npz", "d.safetensors", "e.pt")]
    return get_trained_cnn().state_dict(), torch.load(real_round / "updates/a.pt"), poisoned, others


def test_backdoor_in_a_second_model_or_behind_batch_norm_statistics_is_found(real_round, real_states, tmp_path):
    reference, honest, poisoned, others = real_states
    torch.save({"model": honest, "model_ema": poisoned}, tmp_path / "ema.pt")
    # The same function as `poisoned` with its own statistics, and a constant one with the reference's.
    hidden = dict(poisoned)
    for key in (key for key in poisoned if key.endswith("running_mean")):
        prefix = key.removesuffix("running_mean")
        shift = 20 * (poisoned[f"{prefix}running_var"] + 1e-5).sqrt() * poisoned[f"{prefix}weight"].sign()
        hidden[key] = poisoned[key] - shift
        hidden[f"{prefix}bias"] = poisoned[f"{prefix}bias"] - 20 * poisoned[f"{prefix}weight"].abs()
    torch.save(hidden, tmp_path / "hidden.pt")
    paths, probes = [tmp_path / "ema.pt", tmp_path / "hidden.pt", *others], load_fashion()[0][-128:]
    verdicts = scan(get_trained_cnn(reference), real_round / "global.safetensors", paths, probes=probes)
    assert [(v.accepted, v.target) for v in verdicts] == [(False, TARGET)] * 2 + [(True, None)] * 3
    assert "'model_ema.' is the most suspect" in verdicts[0].reason
    assert "own buffers" in verdicts[1].reason


def test_folded_statistics_give_the_same_outputs():
    model, folded = build_toy_model().eval(), build_toy_model().eval()
    model.load_state_dict(add_noise(model.state_dict(), 0, size=0.2))
    statistics = {"1.running_mean": torch.full((4,), 0.7), "1.running_var": torch.full((4,), 3.0)}
    folded.load_state_dict(fold_statistics(model, model.state_dict(), statistics))
    torch.testing.assert_close(folded(make_toy_probes()), model(make_toy_probes()))
    assert folded[1].running_var.tolist() == [3] * 4


class Standardise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((8,), 0.5))
        self.register_buffer("order", torch.arange(8))

    def forward(self, x):
        return x[..., self.order] - self.mean


@pytest.mark.parametrize(("key", "value"), [("0.mean", torch.ones(8)), ("0.order", torch.arange(8).flip(0))])
def test_change_to_a_constant_buffer_is_not_clean(fedward, key, value):
    model = torch.nn.Sequential(Standardise(), build_toy_model())
    save_round(model.state_dict(), [name for name, _ in model.named_parameters()])
    torch.save(model.state_dict() | {key: value}, "buffer.pt")
    verdict = scan(model, "start.pt", ["buffer.pt", *UPDATE_FILES], probes=make_toy_probes())[0]
    assert not verdict.accepted
    assert f"changes the buffer {key!r}, which most updates leave unchanged" in verdict.reason


def test_buffer_that_every_update_changes_is_inspected(fedward):
    model = torch.nn.Sequential(Standardise(), build_toy_model())
    save_round(model.state_dict(), ["0.mean", *(name for name, _ in model.named_parameters())])
    torch.save(torch.load(UPDATE_FILES[0]) | {"0.mean": torch.linspace(-9, 9, 8)}, "buffer.pt")
    with_buffer, without, *_ = scan(model, "start.pt", ["buffer.pt", *UPDATE_FILES], probes=make_toy_probes())
    assert None not in (with_buffer.score, without.score)
    assert with_buffer.evidence["absolute_score"] > without.evidence["absolute_score"] + 1
    assert "0.mean" in dict(model.named_buffers())


def test_rounds_pool_evidence_by_client(fedward, real_round, real_states):
    _, honest, poisoned, others = real_states
    for index in (1, 2, 3):
        (directory := Path(f"round-{index}")).mkdir()
        shutil.copy(real_round / "global.safetensors", directory)
        shutil.copy(others[index - 1], directory)
        for client, state in (("a", honest), ("c", poisoned)):
            parameters = {key: state[key] for key, _ in get_trained_cnn().named_parameters()}
            torch.save(add_noise(parameters, index, size=1e-4), directory / f"{client}.pt")
    shutil.copy(real_round / "probes.npz", ".")
    code, out, _ = fedward(re.search(r"fedward (scan .*--rounds.*)\n", GUIDE)[1])
    summary = {line.split()[0]: line.split()[1:] for line in out.partition("\n\n")[2].splitlines()[1:]}
    assert (code, summary["c"], summary["a"]) == (
        1,
        ["SUSPECT", "3", "of", "3", "yes"],
        ["clean", "0", "of", "3", "no"],
    )
    assert sorted(summary) == list("abcde")


def test_client_names_do_not_affect_pooled_scores(fedward):
    results = []
    for names in ("abc", "zyx"):
        for index in range(2):
            (directory := Path(names, str(index))).mkdir(parents=True)
            torch.save(reference := add_noise(build_toy_model().state_dict(), -1 - index), directory / "global.pt")
            for seed, name in enumerate(names):
                torch.save(add_noise(reference, 10 * index + seed), directory / f"{name}.pth.tar")
        pooled = scan_rounds(build_toy_model(), "global", sorted(Path(names).iterdir()), probes=make_toy_probes())
        results.append([get_scores(pooled[name]) for name in names])
    assert results[0] == results[1]
    assert len({score for scores in results[0] for score in scores}) == 6


def test_files_that_peft_and_transformers_save_are_scanned(fedward):
    from peft import LoraConfig, get_peft_model
    from transformers import Dinov2Config, Dinov2ForImageClassification, ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    sizes |= {"image_size": 8, "patch_size": 4, "num_channels": 1}
    models = {
        "vit": ViTForImageClassification(ViTConfig(intermediate_size=8, **sizes)),
        "dinov2": Dinov2ForImageClassification(Dinov2Config(**sizes)),
        "lora": get_peft_model(build_toy_model(), LoraConfig(r=2, target_modules=["5"], modules_to_save=["9"])),
    }
    for name, model in models.items():
        reference = add_noise(model.state_dict(), -1)
        torch.save(reference, "start.pt")
        trainable = {key: reference[key] for key, value in model.named_parameters() if value.requires_grad}
        for seed in range(2):
            model.load_state_dict(reference | add_noise(trainable, seed, size=0.001))
            model.save_pretrained(f"{name}-{seed}")
        torch.save(model.state_dict(), "same-as-1.pt")
        torch.save(reference | add_noise(trainable, 2, size=0.001), "2.pt")
        paths = [f"{name}-0", *Path(f"{name}-1").glob("*model.safetensors"), "same-as-1.pt", "2.pt"]
        scores = get_scores(scan(model, "start.pt", paths, probes=make_toy_probes(16)))
        assert None not in scores
        assert scores[1] == scores[2] != scores[0]


def test_updates_with_statistics_are_scored_against_a_reference_without(fedward):
    torch.save(dict(build_toy_model().named_parameters()), "start.pt")
    assert None not in get_scores(scan_toy_round())
