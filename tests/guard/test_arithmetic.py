import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fixtures import add_noise, assert_same_state, build_toy_model
from hypothesis import given
from hypothesis import strategies as st

from fedward.core.serialization import encode_tensors, read_tensors
from fedward.core.state_dicts import (
    LazyState,
    average_states,
    clip_update,
    compute_distance,
    compute_extremes,
    move_tensor,
)
from fedward.defences.baselines import geometry
from fedward.guard.states import digest
from fedward.guard.weights import cap_weights
from fedward.inference.inputs import Inputs


def make_state(*values, dtype=torch.float32):
    return {"w": torch.tensor(values, dtype=dtype)}


@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(0.01, 100)), min_size=1, max_size=8))
def test_average_is_the_weighted_mean(pairs):
    mean = average_states([make_state(value) for value, _ in pairs], [weight for _, weight in pairs])["w"].item()
    assert mean == pytest.approx(sum(v * w for v, w in pairs) / sum(w for _, w in pairs), abs=1e-4)


def test_half_precision_neither_overflows_nor_drifts():
    states = [make_state(60000, index % 2, dtype=torch.float16) for index in range(1000)]
    assert average_states(states, [1] * 1000)["w"].tolist() == pytest.approx([60000, 0.5], rel=1e-5)


def test_clipping_covers_only_the_given_keys():
    origin, far = make_state(1, 1) | {"var": torch.ones(1)}, make_state(7, 9) | {"var": torch.tensor([50.0])}
    assert compute_distance(far, origin, ["w"]) == 10
    clipped = clip_update(far, origin, 5, ["w"])
    assert (clipped["w"].tolist(), clipped["var"].item()) == ([4, 5], 50)
    assert clip_update(origin, origin, 0, ["w"]) is origin


@pytest.mark.parametrize("shape", [(), (7,), (2**20 + 1,), (2, 2**19), (520, 64, 3, 3)])
def test_distance_is_accurate_at_any_size(shape):
    origin = torch.rand(shape)
    state = origin + torch.rand(shape)
    expected = (state.double() - origin.double()).square().sum().sqrt().item()
    assert compute_distance({"w": state}, {"w": origin}, ["w"]) == pytest.approx(expected, rel=1e-5)


def test_memory_format_changes_neither_distance_nor_extremes():
    origin, state = ({"w": torch.randn(520, 64, 3, 3)} for _ in range(2))
    permuted = {"w": state["w"].contiguous(memory_format=torch.channels_last)}
    assert compute_distance(permuted, origin, ["w"]) == compute_distance(state, origin, ["w"])
    assert compute_extremes(permuted) == {"w": (state["w"].min().item(), state["w"].max().item())}
    assert compute_extremes({"w": torch.tensor([[1.0], [3.0]]).expand(2, 2)}) == {"w": (1, 3)}


@pytest.mark.parametrize("limit", [2**28, 1000, 170])
def test_blocks_of_lazy_states_retain_no_more_than_the_limit(limit, monkeypatch):
    monkeypatch.setattr(geometry, "_MAX_LOADED_VALUES", limit)
    monkeypatch.setattr(geometry, "_BLOCK_VALUES", 100)
    stored, loaded = torch.randn(20, 11, 9), []

    def load_tensor(index, key):
        loaded.append(weakref.ref((tensor := stored[index].clone()).untyped_storage()))
        assert 99 * sum(reference() is not None for reference in loaded) <= limit + 99
        return tensor

    blocks = geometry.iterate_blocks([LazyState(["w"], partial(load_tensor, index)) for index in range(20)], "w")
    assert torch.cat(list(blocks), 1).equal(stored.flatten(1))


def test_encoding_accepts_tied_overlapping_and_strided_tensors():
    base = torch.arange(12.0).view(3, 4)
    tensors = {"base": base, "tied": base, "row": base[1], "transposed": base.T, "parameter": torch.nn.Parameter(base)}
    assert_same_state(dict(sorted(read_tensors(encode_tensors(tensors)).items())), dict(sorted(tensors.items())))


def test_digest_depends_only_on_the_content():
    plain = add_noise(build_toy_model().state_dict(), 0)
    same = [
        dict(reversed(plain.items())),
        {f"module.{key}": value for key, value in plain.items()},
        {key: value.numpy()[()] for key, value in plain.items()},
        plain | {"5.weight": plain["5.weight"].T.contiguous().T},
    ]
    others = [
        plain | {"5.weight": plain["7.weight"], "7.weight": plain["5.weight"]},
        plain | {"5.weight": plain["5.weight"].flatten()},
        plain | {"9.bias": plain["9.bias"].nextafter(torch.ones(4))},
    ]
    assert {digest(form) for form in same} == {digest(plain)}
    assert len({digest(form) for form in [plain, *others]}) == 4


@given(st.lists(st.floats(1e-300, 1e300), min_size=3, max_size=9))
def test_weight_is_at_most_half_and_three_times_the_median(reported_weights):
    weights = cap_weights(dict(enumerate(reported_weights)), 3).values()
    assert max(weights) <= 3
    assert max(weights) / sum(weights) <= 0.5 + 1e-12


def test_float64_is_not_moved_to_mps():
    tensor = SimpleNamespace(dtype=torch.float64, to=lambda device: "float64")
    tensor.float = lambda: SimpleNamespace(to=lambda device: "float32")
    assert [move_tensor(tensor, torch.device(name)) for name in ("mps", "cuda")] == ["float32", "float64"]


def test_each_channel_has_the_range_of_its_probes():
    probes = torch.tensor([[[0.0, 1], [-5, 0]], [[2, 1], [5, 0]]])
    inputs = Inputs.describe(probes, None, None, None)
    assert inputs.scale_from_unit(torch.tensor([0.0, 1])).tolist() == [[0, 2], [-5, 5]]
