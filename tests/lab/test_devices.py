import pytest
import torch

from fedward import FedwardError
from fedward.lab.config.devices import select_device


def test_device_index_must_exist(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert [str(select_device(name)) for name in ("auto", "cuda", "cuda:1", "cpu")] == ["cuda", "cuda", "cuda:1", "cpu"]
    with pytest.raises(FedwardError, match=r"no cuda:2 device.*from 0 to 1"):
        select_device("cuda:2")
