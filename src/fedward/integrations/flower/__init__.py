"""Guards a Flower app: `GuardedStrategy(FedAvg(), model, probes=x)`."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError("Flower is not installed; run: pip install 'fedward[flower]'", name="flwr")

from fedward.integrations.flower.strategy import GuardedStrategy

__all__ = ["GuardedStrategy"]
