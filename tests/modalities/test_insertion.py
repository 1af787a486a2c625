import torch
from hypothesis import given
from hypothesis import strategies as st

from fedward.modalities.insertion import NO_TOKEN, SequenceFormat, insert_tokens


def test_a_full_text_loses_its_last_words_and_a_short_one_its_padding():
    ids = torch.tensor([[1, 10, 11, 12, 13, 2], [1, 10, 2, 0, 0, 0]])
    new, source = insert_tokens(
        ids, torch.tensor([6, 3]), torch.tensor([[7, 8], [9, -1]]), torch.tensor([0.5, 0]), SequenceFormat(1, 1)
    )
    assert new.tolist() == [[1, 10, 7, 8, 11, 2], [1, 9, 10, 2, 0, 0]]
    assert (ids != 0).gather(1, source).equal(new != 0)


@given(
    layout=st.builds(SequenceFormat, st.integers(0, 2), st.integers(0, 2), st.booleans(), st.just(())),
    words=st.integers(1, 6),
    added=st.integers(0, 6),
    fraction=st.floats(0, 0.999),
)
def test_inserting_agrees_with_doing_it_to_a_list(layout, words, added, fraction):
    def pad_row(body):
        row = [1] * layout.prefix_length + body + [2] * layout.suffix_length
        padding = [0] * (6 - len(body))
        return padding + row if layout.pads_left else row + padding

    body, tokens = list(range(10, 10 + words)), list(range(50, 50 + added))
    ids, length = torch.tensor([pad_row(body)]), torch.tensor([layout.prefix_length + words + layout.suffix_length])
    token_row = torch.tensor([tokens + [NO_TOKEN] * (7 - added)])
    new, source = insert_tokens(ids, length, token_row, torch.tensor([fraction], dtype=torch.float64), layout)
    kept = body[: 6 - added]
    cut = int(fraction * (len(kept) + 1))
    assert new[0].tolist() == pad_row(kept[:cut] + tokens + kept[cut:])
    assert (ids != 0).gather(1, source).equal(new != 0)
