import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st

from fedward.lab.execution.pickling import serialize

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]
VIEWS = [
    lambda x: x,
    lambda x: x[1:],
    lambda x: x[::2],
    lambda x: x[:0],
    lambda x: x[:1].expand(x.shape),
    lambda x: x.sum(),
]


@given(st.sampled_from(DTYPES), st.permutations(range(4)), st.sampled_from(VIEWS))
def test_tensor_keeps_values_strides_and_alignment(dtype, order, view):
    expected = view((torch.arange(24) % 7).to(dtype).reshape(2, 1, 3, 4).permute(order))
    actual = pickle.loads(serialize(expected))
    assert torch.equal(actual, expected)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert actual.data_ptr() % 64 == expected.data_ptr() % 64
    assert expected.untyped_storage().resizable()


def test_model_stays_trainable_and_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    restored = pickle.loads(serialize(model))
    assert restored[1].weight is restored[0].weight
    restored(torch.ones(2)).sum().backward()
    assert restored[1].bias.grad.tolist() == [1, 1]
