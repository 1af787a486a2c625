"""Checkpoints as frameworks save them give the same state, and bad ones a message."""

import argparse
import enum
import io
import os
import zipfile
from collections import OrderedDict, defaultdict, deque
from datetime import date
from functools import partial, reduce
from inspect import isfunction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures import assert_same_state, build_toy_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward import FedwardError
from fedward.scan.files import MAX_PROBES, read_entries, read_probes
from fedward.scan.matching import find_models, match_state

STATE = build_toy_model(1).state_dict()
FLOATS = {key: value for key, value in STATE.items() if value.is_floating_point()}
ARRAYS = {key: value.numpy() for key, value in STATE.items()}


def read_state(path, model=None):
    return match_state(model or build_toy_model(), read_entries(path), path)


def add_prefix(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def save_file(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix.lower() == ".safetensors":
        safetensors.torch.save_file(content, path)
    elif path.suffix.lower() == ".npz":
        with path.open("wb") as stream:
            np.savez(stream, *content) if isinstance(content, list) else np.savez_compressed(stream, **content)
    else:
        torch.save(content, path)
    return path


EQUIVALENT_FILES = {
    "bare.pt": STATE,
    "bare.SafeTensors": STATE,
    "bare.NPZ": ARRAYS | {"round": 3, "note": "text"},
    "no suffix": STATE,
    "parameters.pt": build_toy_model(1).state_dict(keep_vars=True),
    "wrapped.safetensors": add_prefix("_orig_mod.module."),
    "nested.pth.tar": {
        "epoch": 3,
        "state_dict": add_prefix("module."),
        "state_dict_ema": build_toy_model(2).state_dict(),
    },
    "nested.pt": {"model": STATE, "optimizer": {"state": {0: {"exp_avg": torch.ones(4, 1, 3, 3)}}}},
    "own-nest.pt": {"model": "toy", "net": STATE, "losses": [0.5, 0.4], "rng": torch.ones(5)},
    "lightning.ckpt": {"state_dict": add_prefix("model.") | {"loss.weight": torch.ones(4)}, "callbacks": {"a": None}},
    "flower.npz": list(ARRAYS.values()),
    "flower-floats.npz": [value.astype(">f8") for value in ARRAYS.values()],
    "flower-record.safetensors": {str(index): value for index, value in enumerate(STATE.values())},
    "no-counter.npz": [value.numpy() for value in FLOATS.values()],
    "empty-counter.pt": STATE | {"1.num_batches_tracked": torch.empty(0)},
    "numpy.pt": {"model": ARRAYS},
    "longdouble.pt": {"model": {key: value.astype(np.longdouble) for key, value in ARRAYS.items()}},
    "numpy-metadata.pt": STATE | {"class_weights": np.ones(4)},
    "object-metadata.npz": ARRAYS | {"config": {"rate": 0.1}},
    "object-array.npz": {"weights": np.array(list(ARRAYS.values()), dtype=object)},
    "list.pt": {"model": list(STATE.values())},
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_format_gives_the_same_state(name, tmp_path):
    assert_same_state(read_state(save_file(tmp_path / name, EQUIVALENT_FILES[name])), FLOATS)


def test_legacy_torch_format_is_rejected(tmp_path):
    torch.save(STATE, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(FedwardError, match=r"before 1\.6"):
        read_state(tmp_path / "old.pt")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_upcast(dtype, tmp_path):
    half = {key: value.to(dtype) for key, value in FLOATS.items()}
    assert_same_state(
        read_state(save_file(tmp_path / "half.safetensors", half)), {k: v.float() for k, v in half.items()}
    )


def test_list_of_parameters_alone_gets_their_names(tmp_path):
    weights = {key: STATE[key] for key, _ in build_toy_model().named_parameters()}
    assert_same_state(read_state(save_file(tmp_path / "p.npz", [value.numpy() for value in weights.values()])), weights)


def test_one_name_of_a_tied_weight_is_enough_and_two_must_agree(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert list(read_state(save_file(tmp_path / "a.pt", {"1.weight": torch.eye(2)}), model)) == ["0.weight", "1.weight"]
    with pytest.raises(FedwardError, match="tied"):
        read_state(save_file(tmp_path / "b.pt", {"0.weight": torch.eye(2), "1.weight": torch.ones(2, 2)}), model)


@given(st.lists(st.sampled_from(["module", "_orig_mod", "model", "state_dict", "net", "0"]), max_size=4), st.booleans())
def test_any_nesting_gives_the_same_state(tmp_path_factory, names, dotted):
    content = STATE
    for name in names:
        content = add_prefix(f"{name}.", content) if dotted else {name: content}
    assert_same_state(read_state(save_file(tmp_path_factory.getbasetemp() / "nest.pt", content)), FLOATS)


def make_cycle():
    loop = OrderedDict()
    loop["again"] = loop
    return loop


def make_exponential_tree():
    node = {"w": torch.ones(1)}
    for _ in range(12):
        node = dict.fromkeys("abcdefgh", node)
    return node


def make_many_entries():
    header = b"{" + b'"k":{},' * 100_001  # not valid JSON, so only a check on the raw header can name the limit
    return len(header).to_bytes(8, "little") + header


def make_zip_bomb():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(65 << 20))
    return stream.getvalue()


INVALID_FILES = {
    "empty.pt": (b"", "is empty"),
    "text.pt": (b"version https://git-lfs.github.com/spec/v1", "no checkpoint"),
    "cut.safetensors": (safetensors.torch.save(STATE)[:-9], "as safetensors"),
    "cut.npz": (b"PK\x03\x04", "damaged"),
    "module.pt": (build_toy_model(), "none of the model's tensors"),
    "pickled-ema.pt": ({"model": STATE, "ema": build_toy_model(2)}, "could be weights"),
    "renamed-ema.pt": (
        {"model": STATE, "ema": {"0weight": STATE["0.weight"]}},
        "'ema.0weight', which could be weights",
    ),
    "flat-ema.pt": (
        {"model": STATE, "ema": nn.utils.parameters_to_vector(build_toy_model().parameters())},
        "could be weights",
    ),
    "negated.pt": (STATE | {"9.bias": torch.ones(4)._neg_view()}, "no plain tensor"),
    "a-00001-of-00002.pt": (STATE, "one of 2 shards, but its directory has 1"),
    "missing.index.json": (b'{"weight_map": {"0.weight": "absent.pt"}}', "missing"),
    "outside.index.json": (b'{"weight_map": {"0.weight": "../a.pt"}}', "Invalid name"),
    "entries.safetensors": (make_many_entries, "100,000 entries"),
    "entries.npz": (b"PK\x03\x04" + b"PK\x01\x02" * 100_001, "100,000 entries"),
    "copies.pt": ({f"copy{index}": STATE for index in range(9)}, "over 8"),
    "tensor.pt": (torch.ones(3), "none of the model's tensors"),
    "other.pt": ({"fc.weight": torch.ones(3)}, "none of the model's tensors"),
    "deeper.pt": (STATE | {"11.bias": torch.ones(4)}, "'11.bias', which the model lacks"),
    "shape.pt": (STATE | {"9.bias": torch.ones(1).expand(2**40)}, r"in '9.bias', but the model has \(4,\)"),
    "integers.pt": (STATE | {"9.bias": torch.ones(4).long()}, "dtype torch.int64"),
    "sparse.pt": (STATE | {"9.bias": torch.ones(4).to_sparse()}, "no plain tensor"),
    "numbers.pt": (STATE | {"9.bias": [1.0] * 4}, "no plain tensor"),
    "hidden.pt": (STATE | {"9.bias": {"": torch.ones(4)}}, "which the model lacks"),
    "void.npz": (ARRAYS | {"9.bias": np.zeros(4, "V2")}, "no plain tensor"),
    "twice.pt": (STATE | {"module.9.bias": torch.ones(4)}, "twice"),
    "decoy.pt": ({"state_dict": STATE, "model": {"9.bias": torch.ones(4)}}, "two models"),
    "count.npz": (list(ARRAYS.values())[:3], "3 unnamed arrays"),
    "loop.pt": (make_cycle(), "none of the model's tensors"),
    "deep.pt": (reduce(lambda inner, _: {"a": inner}, range(20), STATE), "16 levels"),
    "doubling.pt": (make_exponential_tree, "100,000 entries"),
    "bomb.npz": (make_zip_bomb, "200 times"),
    "bomb.pt": (make_zip_bomb, "200 times"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("bomb", "doubling"))) for name in INVALID_FILES],
)
def test_invalid_file_error_names_the_file_and_cause(name, tmp_path):
    content, message = INVALID_FILES[name]
    with pytest.raises(FedwardError, match=message) as raised:
        read_state(save_file(tmp_path / name, content() if isfunction(content) else content))
    assert name in str(raised.value)


@pytest.mark.parametrize("name", ["payload.pt", "payload.npz", "payload.safetensors", "payload.pkl"])
def test_no_file_runs_code(name, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    if name == "payload.npz":
        np.savez(tmp_path / name, np.array([Payload()]))
    else:
        torch.save(
            {"model": STATE, "more": Payload()}, tmp_path / name, _use_new_zipfile_serialization="pkl" not in name
        )
    with pytest.raises(FedwardError, match=r"asks to run \w+\.mkdir|as safetensors|before 1"):
        read_state(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_probes_come_from_x_or_the_only_array(tmp_path):
    x = torch.arange(40.0).view(20, 2)
    np.save(tmp_path / "d.npy", x.numpy())
    for path in (
        save_file(tmp_path / "a.npz", {"y": np.ones(20), "X": x.numpy()}),
        save_file(tmp_path / "b.npz", [x.numpy()]),
        save_file(tmp_path / "c.pt", x),
        tmp_path / "d.npy",
    ):
        assert read_probes(path)[0].equal(x)
    with pytest.raises(FedwardError, match="no array 'x'"):
        read_probes(save_file(tmp_path / "e.npz", ARRAYS))


def test_other_array_does_not_replace_a_non_numeric_x(tmp_path):
    with pytest.raises(FedwardError, match="no array 'x' of numbers"):
        read_probes(save_file(tmp_path / "a.npz", {"x": np.array(["a", "b"]), "y": np.eye(2)}))


def test_many_probes_are_sampled_from_the_whole_file(tmp_path):
    rows, indices = read_probes(save_file(tmp_path / "x.pt", torch.arange(5000.0).view(-1, 1)))
    assert len(rows) == MAX_PROBES
    assert rows.max() > 4500
    assert rows.flatten().tolist() == indices


class Mode(enum.Enum):
    FAST = 1


class AttributeDict(dict):
    """Fails if a reader creates or restores an instance."""

    def __setstate__(self, state):
        raise AssertionError("code from the checkpoint ran")


@pytest.mark.parametrize("protocol", [2, 5])
def test_metadata_of_any_class_is_skipped(tmp_path, protocol):
    config = AttributeDict(mode={Mode.FAST: 1}, path=Path("a"), day=date(2020, 1, 1), labels={1, 2}, empty=b"")
    config.parent = config["child"] = AttributeDict(parent=config)
    metadata = {
        "config": config,
        "args": argparse.Namespace(rate=np.float64(0.1), names=np.array(["a"]), device=torch.device("cpu")),
        "loss": nn.CrossEntropyLoss(torch.ones(4)),
        "optimiser": partial(torch.optim.SGD, lr=0.1),
        "history": [defaultdict(list, a=[1]), deque([1.0]), [0.5] * 200_000],
        "rng": (np.random.RandomState(0).get_state(), np.random.default_rng(0), torch.get_rng_state()),
    }
    torch.save({"state_dict": STATE, "hyper_parameters": metadata}, tmp_path / "a.ckpt", pickle_protocol=protocol)
    assert_same_state(read_state(tmp_path / "a.ckpt"), FLOATS)


@given(
    st.sampled_from([torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint16, torch.bool]),
    st.integers(0, 4),
    st.integers(1, 3),
)
def test_tensor_views_equal_those_of_torch_load(tmp_path_factory, dtype, start, step):
    base = torch.arange(24).view(4, 6).to(dtype)
    content = {
        "slice": base[start:, ::step],
        "transposed": base.T,
        "expanded": base[1].expand(3, 6),
        "scalar": base[1, 1],
    }
    path = save_file(tmp_path_factory.getbasetemp() / "views.pt", content)
    torch.testing.assert_close(read_entries(path), torch.load(path), rtol=0, atol=0)


OTHER = build_toy_model(2)


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "model_ema": OTHER.state_dict()},
        {**OTHER.state_dict(), "model": STATE},
        {"state_dict": add_prefix("net.") | add_prefix("teacher.module.", OTHER.state_dict())},
        {"model": STATE, "ema": {"decay": 0.9, "shadow_params": list(OTHER.parameters())}},
        {"model": STATE, "callbacks": [None, {("a", 1): argparse.Namespace(best=OTHER.state_dict())}]},
        {"model": STATE, "best": {key: value.numpy() for key, value in OTHER.state_dict().items()}},
    ],
)
def test_every_copy_of_the_model_is_found(tmp_path, content):
    path = save_file(tmp_path / "a.pt", content)
    biases = [entries["9.bias"].tolist() for entries in find_models(OTHER, read_entries(path), path).values()]
    assert biases == [STATE["9.bias"].tolist(), OTHER[9].bias.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("optimiser_class", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Adafactor"])
def test_optimiser_state_is_not_a_model(tmp_path, optimiser_class):
    model = build_toy_model()
    optimiser = getattr(torch.optim, optimiser_class)(
        model.parameters(), **{"momentum": 0.9} if optimiser_class == "SGD" else {}
    )
    model(torch.ones(2, 1, 8, 8)).sum().backward()
    optimiser.step()
    assert_same_state(read_state(save_file(tmp_path / "a.pt", {**STATE, "optimizer": optimiser.state_dict()})), FLOATS)
