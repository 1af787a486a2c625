"""A pretrained text model of which clients train and send only LoRA adapters and a head."""

from torch import Tensor, nn

from fedward.data.pretrained import load_pretrained
from fedward.data.vocabulary import Vocabulary
from fedward.lab.models.adapters import AdapterModel, add_adapters
from fedward.lab.models.layers import disable_dropout

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class TextAdapterModel(AdapterModel):
    def __init__(self, model: nn.Module, pad_id: int) -> None:
        super().__init__(model)
        self.pad_id = pad_id

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=ids != self.pad_id).logits


def lora(
    input_shape: tuple[int, ...], classes: int, *, vocabulary: Vocabulary, pretrained: str = MINILM, rank: int = 8
) -> nn.Module:
    options = {"num_labels": classes, "pad_token_id": vocabulary.pad, "ignore_mismatched_sizes": True}
    base = load_pretrained("AutoModelForSequenceClassification", pretrained, dtype="float32", **options)
    return TextAdapterModel(add_adapters(disable_dropout(base), rank, "SEQ_CLS"), vocabulary.pad)
