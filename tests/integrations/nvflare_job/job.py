"""Runs a guarded job in NVFlare's simulator, with the files of the directory in its first argument."""

import sys
from pathlib import Path

from classifier import Classifier
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

from fedward.integrations.nvflare import GuardedAggregator

directory = Path(sys.argv[1])
recipe = FedAvgRecipe(
    name="job",
    model=Classifier(),
    initial_ckpt=str(directory / "initial.pt"),
    min_clients=3,
    num_rounds=2,
    train_script="client.py",
    key_metric="",
    aggregator=GuardedAggregator(probes=directory / "probes.npz", state_file=directory / "guard.safetensors"),
)
recipe.execute(SimEnv(num_clients=3, workspace_root=str(directory)))
