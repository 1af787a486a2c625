import numpy as np
import torch
from lab.small import bands

from fedward.lab.config.settings import Training
from fedward.lab.peer_training import PeerTrainer


def test_model_with_softmax_trains_like_its_logits(tmp_path):
    def train_model(name):
        trainer = PeerTrainer(name, path, path, 4, None, "group")
        trainer.train_round(Training(epochs=3), "seed")
        assert trainer.measure_accuracy() > 0.9
        return trainer.model.state_dict()

    examples, path = bands(None).train, tmp_path / "data.npz"
    np.savez(path, x=examples.x / 64, y=examples.y)
    torch.testing.assert_close(train_model("lab.small:softmax_net"), train_model("lab.small:net"))
