import pytest
import torch
import torch.nn.functional as F

from fedward.lab.models.cnn import HalvingPool


@pytest.mark.parametrize("size", [(4, 6), (5, 6), (4, 7)])
def test_pooling_without_gradients_is_torchs_own(size):
    x = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0)).to(memory_format=torch.channels_last)
    x[0, 0, 0, 1] = torch.nan
    torch.testing.assert_close(HalvingPool(2)(x), F.max_pool2d(x, 2), rtol=0, atol=0, equal_nan=True, check_stride=True)
