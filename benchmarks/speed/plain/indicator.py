"""BackdoorIndicator's server, as its paper describes it: a fixed number of planting passes in every round."""

import copy
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from benchmarks.speed.harness import CORES
from benchmarks.speed.plain.training import average_states
from fedward import Review, Verdict


class IndicatorServer:
    """It has a guard's two calls, so that the simulator can drive it. Its batches are made once."""

    def __init__(self, model, x, classes, passes):
        self.model, self.x, self.classes, self.passes = copy.deepcopy(model), x, classes, passes
        self.y = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)) % classes
        self.batches = list(zip(x.split(64), self.y.split(64), strict=True))

    def broadcast(self, state):
        self.start = copy.deepcopy(state)
        self.model.load_state_dict(state)
        self.model.train()
        anchor = torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()
        optimiser = torch.optim.SGD(self.model.parameters(), 0.005, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [10, 20, 30, 160], 0.8)
        with _use_all_cores():
            for _ in range(self.passes):
                for x, y in self.batches:
                    optimiser.zero_grad()
                    drift = (torch.nn.utils.parameters_to_vector(self.model.parameters()) - anchor).norm()
                    (F.cross_entropy(self.model(x), y) + 0.1 * drift).backward()
                    optimiser.step()
                schedule.step()
        planted = copy.deepcopy(self.model.state_dict())
        self.statistics = {key: value for key, value in planted.items() if "running_" in key}
        return planted | {key: self.start[key] for key in self.statistics}

    @torch.no_grad()
    def review(self, replies):
        verdicts = {}
        self.model.eval()
        with _use_all_cores():
            for client, reply in replies.items():
                self.model.load_state_dict(reply | self.statistics)
                is_correct = torch.cat([self.model(x).argmax(1) == y for x, y in self.batches]).float()
                score = max(is_correct[self.y == label].mean().item() for label in range(self.classes))
                verdicts[client] = Verdict(client, score < 0.95, "", score)
            accepted = [replies[client] for client, verdict in verdicts.items() if verdict.accepted]
            return Review(0, average_states(accepted) if accepted else self.start, verdicts, {}, {})


@contextmanager
def _use_all_cores():
    threads = torch.get_num_threads()
    torch.set_num_threads(CORES)
    yield
    torch.set_num_threads(threads)
