"""Resolves the setting `device`."""

import torch

from fedward.core.errors import FedwardError


def select_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise FedwardError(f"unknown device {name!r}; use auto, cpu, cuda or mps") from None
    if device.type != "cpu" and (accelerator is None or device.type != accelerator.type):
        raise FedwardError(f"this machine has no {name} device; use device=auto")
    if device.type != "cpu" and (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise FedwardError(f"this machine has no {name} device; its {device.type} indices run from 0 to {count - 1}")
    return device
