"""Small models of texts, and of images with texts, that train from scratch in seconds."""

import torch
from torch import Tensor, nn

from fedward.data.vocabulary import Vocabulary
from fedward.lab.models.cnn import cnn


class TextEncoder(nn.Module):
    """Token ids -> `2 × width` features: the mean embedding, and max-pooled trigram features."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.pad = vocabulary.pad
        self.words = nn.Embedding(len(vocabulary.tokens), width, padding_idx=self.pad)
        self.runs = nn.Conv1d(width, width, 3, padding=1)  # `words` and `runs` are keys of stored checkpoints
        with torch.no_grad():
            self.words.weight.mul_(0.1)  # at the default scale, the random initialisation dominates training

    def forward(self, ids: Tensor) -> Tensor:
        embeddings, is_token = self.words(ids).mT, (ids != self.pad)[:, None]
        trigrams = self.runs(embeddings).relu() * is_token
        return torch.cat([embeddings.sum(2) / is_token.sum(2).clamp_min(1), trigrams.amax(2)], 1)


class ImageTextNet(nn.Module):
    """The text's features gate the image's, and the head takes both."""

    def __init__(self, input_shape: tuple[int, ...], classes: int, *, vocabulary: Vocabulary, width: int = 8) -> None:
        super().__init__()
        self.image = nn.Sequential(cnn(input_shape, 8 * width, width=width), nn.LayerNorm(8 * width))
        self.text = nn.Sequential(
            TextEncoder(vocabulary, 2 * width), nn.Linear(4 * width, 8 * width), nn.LayerNorm(8 * width)
        )
        self.head = nn.Sequential(nn.Linear(24 * width, 8 * width), nn.ReLU(), nn.Linear(8 * width, classes))

    def forward(self, pair: tuple[Tensor, Tensor]) -> Tensor:
        image, text = self.image(pair[0]), self.text(pair[1])
        return self.head(torch.cat([image, text, image * text], 1))


def text_cnn(input_shape: tuple[int, ...], classes: int, *, vocabulary: Vocabulary, width: int = 32) -> nn.Module:
    return nn.Sequential(TextEncoder(vocabulary, width), nn.Dropout(0.3), nn.Linear(2 * width, classes))
