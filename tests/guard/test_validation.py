import math

import numpy as np
import pytest
import torch
from fixtures import add_noise, assert_same_state, build_toy_model
from guard.stubs import Reject, get_fill_value, make_constant_state, one_round, peer, review_constants, server
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedward import Defence

KEY = "5.weight"


def corrupt_state(value, key=KEY):
    state = make_constant_state(0.5)
    state[key].view(-1)[1] = value
    return state


def replace_tensor(value, key=KEY):
    return make_constant_state(0.5) | {key: value}


INVALID_REPLIES = {
    "nan": (corrupt_state(math.nan), KEY),
    "infinity": (corrupt_state(-math.inf), KEY),
    "nan buffer": (corrupt_state(math.nan, "1.running_mean"), "1.running_mean"),
    "nan counter": (replace_tensor(torch.tensor(math.nan), "1.num_batches_tracked"), "1.num_batches_tracked"),
    "huge": (corrupt_state(1e30), KEY),
    "huge buffer": (corrupt_state(1e30, "1.running_var"), "1.running_var"),
    "past float32": (replace_tensor(torch.full((16, 16), 1e300, dtype=torch.float64)), KEY),
    "negative variance": (corrupt_state(-1, "1.running_var"), "1.running_var"),
    "missing key": ({key: value for key, value in make_constant_state(0.5).items() if key != KEY}, KEY),
    "extra key": (replace_tensor(torch.ones(1), "extra"), "extra"),
    "key that is no text": (replace_tensor(torch.ones(1), 77), "77"),
    "key twice": (replace_tensor(torch.ones(16, 16), f"module.{KEY}"), KEY),
    "shape": (replace_tensor(torch.ones(16, 15)), KEY),
    "shape that would broadcast": (replace_tensor(torch.ones(1)), KEY),
    "huge tensor view": (replace_tensor(torch.ones(1).expand(10**6, 10**6)), KEY),
    "huge array view": (replace_tensor(np.broadcast_to(np.float32(1), (10**6, 10**6))), KEY),
    "integers": (replace_tensor(torch.ones(16, 16, dtype=torch.int64)), KEY),
    "complex": (replace_tensor(torch.ones(16, 16, dtype=torch.complex64)), KEY),
    "sparse": (replace_tensor(torch.eye(16).to_sparse()), KEY),
    "meta": (replace_tensor(torch.ones(16, 16, device="meta")), KEY),
    "objects": (replace_tensor(np.full((16, 16), None)), KEY),
    "list": (replace_tensor([[0.5] * 16] * 16), KEY),
    "no value": (replace_tensor(None), KEY),
    "empty": ({}, "0.weight"),
    "nothing": (None, "NoneType"),
    "bytes": (b"\x80\x04", "bytes"),
    "a module": (build_toy_model(), "Sequential"),
}


class ExpectValidReplies(Defence):
    def decide(self, round, scores):
        assert list(scores) == list(round.replies) == ["a", "b"]
        return ()


@pytest.mark.parametrize(("reply", "key"), INVALID_REPLIES.values(), ids=INVALID_REPLIES)
def test_invalid_reply_is_rejected_with_its_client_and_key(reply, key, tmp_path):
    replies = {"a": make_constant_state(0.1), "mallory": reply, "b": make_constant_state(0.3)}
    served = review_constants(server(defence=ExpectValidReplies(), log=tmp_path / "log"), replies)
    observed = one_round(server(observe_only=True), replies)
    node = peer("me", {name: ["me"] for name in replies}, defence=ExpectValidReplies())
    node.inspect(make_constant_state(0.2), replies)
    for review in (served, observed, node.review()):
        assert review.rejected == ["mallory"]
        assert "'mallory'" in review.verdicts["mallory"].reason
        assert key in review.verdicts["mallory"].reason
        assert list(review.replies) == list(review.weights) == ["a", "b"]
        assert get_fill_value(review.state) == 0.2


@given(
    st.sampled_from([key for key in make_constant_state(0) if "batches" not in key]),
    st.sampled_from([math.nan, math.inf, -1e9]),
)
def test_invalid_value_in_any_tensor_is_detected_without_inputs(key, value):
    review = one_round(server(probes=None), {"a": make_constant_state(0.1), "b": corrupt_state(value, key)})
    assert (review.rejected, get_fill_value(review.state)) == (["b"], 0.1)


FORMS = {
    "half": lambda value: value.half() if value.is_floating_point() else value,
    "bfloat16": lambda value: value.bfloat16() if value.is_floating_point() else value,
    "all double": lambda value: value.double(),
    "arrays": lambda value: value.numpy(),
    "array scalars": lambda value: value.numpy()[()],
    "big-endian": lambda value: value.numpy().astype(value.numpy().dtype.newbyteorder(">")),
    "read-only views": lambda value: np.broadcast_to(value.numpy().flat[0], value.shape),
    "parameters": lambda value: nn.Parameter(value, value.is_floating_point()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_equivalent_dtypes_and_containers_are_accepted(form):
    review = one_round(server(), {"a": {key: form(value) for key, value in make_constant_state(0.25).items()}})
    assert_same_state(review.state, make_constant_state(0.25))
    assert not any(value.requires_grad for value in review.state.values())


def test_order_of_keys_and_clients_does_not_matter():
    replies = {client: add_noise(build_toy_model().state_dict(), seed) for seed, client in enumerate(["b", 10, "a", 9])}
    reordered = {client: dict(reversed(reply.items())) for client, reply in reversed(replies.items())}
    review = one_round(server(), reordered)
    assert review.accepted == [9, 10, "a", "b"]
    assert_same_state(review.state, one_round(server(), replies).state)


def test_integer_buffers_keep_the_broadcast_value():
    counter = "1.num_batches_tracked"
    replies = {count: replace_tensor(torch.tensor(count), counter) for count in (3, 8)}
    kept = one_round(server(), replies, replace_tensor(torch.tensor(2), counter)).state[counter]
    assert (kept.dtype, kept.item()) == (torch.int64, 2)


def test_buffers_are_averaged_over_the_accepted():
    replies = {mean: replace_tensor(torch.full((4,), float(mean)), "1.running_mean") for mean in (100, 0, 2)}
    assert review_constants(server(defence=Reject(clients=(100,))), replies).state["1.running_mean"].tolist() == [1] * 4


def test_large_buffers_pass_if_the_median_reply_has_them():
    replies = {client: corrupt_state(1e6, "1.running_var") for client in "ab"} | {
        "c": corrupt_state(1e12, "1.running_var")
    }
    assert one_round(server(), replies).rejected == ["c"]


@pytest.mark.parametrize(("key", "value"), [("1.running_mean", 1e20), ("1.running_mean", 2e3), ("1.running_var", 1e8)])
def test_majority_cannot_raise_the_buffer_limit(key, value):
    replies = dict.fromkeys("abcde", corrupt_state(value, key)) | dict.fromkeys("wxyz", make_constant_state(0.5))
    assert one_round(server(), replies).accepted == list("wxyz")


def test_buffer_limit_follows_the_scale_of_the_inputs():
    replies = dict.fromkeys("ab", corrupt_state(1e10, "1.running_var") | {"1.running_mean": torch.full((4,), 1e5)})
    assert one_round(server(input_range=(0, 1e5)), replies).rejected == []


def test_evicted_clients_do_not_affect_the_buffer_limit():
    guard = server()
    guard.evict("x")
    assert one_round(
        guard, {"a": make_constant_state(0.1)} | dict.fromkeys("xy", corrupt_state(1e12, "1.running_var"))
    ).accepted == ["a"]


def test_single_neighbour_cannot_raise_the_buffer_limit():
    node = peer(0, {1: [0]})
    node.inspect(make_constant_state(0.2), {1: corrupt_state(1e12, "1.running_var")})
    assert get_fill_value(node.review().state) == 0.2


class ConstrainedModel(nn.Module):
    """Finite numbers can break it: the scale must be positive, and the shift must not be near 1."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(1, 1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x * torch.linalg.cholesky(self.scale) + ((self.shift - 1).abs() - 0.1).sqrt()


def review_constrained(**replies):
    states = {c: {"scale": torch.tensor([[a]]), "shift": torch.tensor([b])} for c, (a, b) in replies.items()}
    return one_round(server(ConstrainedModel(), probes=torch.eye(3)), states, ConstrainedModel().state_dict())


def test_reply_with_a_failing_forward_pass_is_rejected():
    review = review_constrained(valid=(2.0, 0.0), raises=(-1.0, 0.0), nan=(1.0, 1.0))
    assert (review.accepted, review.state["scale"].item()) == (["valid"], 2)


def test_aggregate_with_a_failing_forward_pass_is_discarded():
    review = review_constrained(low=(1.0, 0.5), high=(1.0, 1.5))
    assert_same_state(review.state, ConstrainedModel().state_dict())
    assert "unchanged" in review.note
    assert not review.replies


def test_only_unusual_replies_to_a_plain_model_get_their_own_trial_pass():
    model, passes = build_toy_model(), []
    model.register_forward_hook(lambda *args: passes.append(1))
    guard, state = server(model), model.state_dict()
    passes.clear()
    unusual = {"large": state | {KEY: 10 * state[KEY]}, "zero variance": state | {"1.running_var": torch.zeros(4)}}
    unusual["distant mean"] = state | {"1.running_mean": torch.full((4,), 3.0)}
    usual = {client: add_noise(state, client) for client in range(5)}
    usual["other data"] = state | {"1.running_mean": torch.ones(4), "1.running_var": torch.full((4,), 9.0)}
    one_round(guard, usual | unusual, state)
    assert len(passes) == len(unusual) + 1


def test_reply_that_overflows_without_a_large_value_never_reaches_the_model():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(48)))
    state = model.state_dict()
    aligned = {key: 0.8 * value + 0.125 for key, value in state.items()}
    review = one_round(server(model, probes=torch.rand(4, 64)), {"a": aligned}, state)
    assert "NaN or infinite" in review.verdicts["a"].reason
    assert_same_state(review.state, state)
