"""Guards an NVIDIA FLARE job: `FedAvgRecipe(..., aggregator=GuardedAggregator(probes="probes.npz"))`."""

from importlib.util import find_spec

if find_spec("nvflare") is None:
    raise ModuleNotFoundError("NVFlare is not installed; run: pip install 'fedward[nvflare]'", name="nvflare")

from fedward.integrations.nvflare.aggregator import GuardedAggregator

__all__ = ["GuardedAggregator"]
