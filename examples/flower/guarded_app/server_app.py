"""The server trains a first model on its own data, and the nodes then improve it."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedward.integrations.flower import GuardedStrategy
from guarded_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    output_directory = Path(config["out"]) if config["out"] else None
    torch.manual_seed(0)
    model, (x, y) = task.build_model(), task.load_examples("server")
    task.train_model(model, x, y, epochs=2)

    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=config["nodes"], min_available_nodes=config["nodes"])
    if config["guard"]:
        log, seed = output_directory and output_directory / "verdicts.jsonl", config["seed"] or None
        strategy = GuardedStrategy(strategy, model, probes=x[:128], defence="contrast", log=log, seed=seed)

    result = strategy.start(
        grid, ArrayRecord(model.state_dict()), num_rounds=config["rounds"], evaluate_fn=evaluate_arrays
    )
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        torch.save(result.arrays.to_torch_state_dict(), output_directory / "model.pt")


def evaluate_arrays(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    return MetricRecord(task.evaluate_state(arrays.to_torch_state_dict()))
