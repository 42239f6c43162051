"""What tells a trainer that its batches' lengths will vary."""

import pytest
import torch

pytestmark = pytest.mark.extras
datasets = pytest.importorskip("datasets")

from yafsdp_compile.integrations.lengths import Lengths  # noqa: E402


@pytest.mark.parametrize(
    ("columns", "longest"),
    [
        ({"input_ids": [[1, 2], [3]]}, 2),
        ({"prompt_ids": [[1], [2]], "chosen_ids": [[1, 2], [3]]}, 3),
        ({"input_ids": [[1, 2], None, [3, 4]], "user_ids": [1, 2, 3], "words": [[], ["a"], []]}, None),
        ({"text": ["a", "bc"]}, None),
    ],
)
def test_stored_rows_are_read_without_the_users_transform(columns, longest):
    dataset = datasets.Dataset.from_dict(columns).with_transform(lambda _: pytest.fail("it ran"))
    assert getattr(Lengths.of(dataset), "longest", None) == longest
    assert not Lengths.of(dataset.with_format(None).to_iterable_dataset()) and not Lengths.of(None)


def test_a_batch_rarely_has_more_tokens_than_expected():
    lengths = torch.empty(4000).log_normal_(6.3, 0.9, generator=torch.Generator().manual_seed(0)).int()
    found = Lengths.of(datasets.Dataset.from_dict({"input_ids": [[0] * n for n in lengths.tolist()]}), limit=4096)
    sums = lengths.clamp(max=4096).view(-1, 8).sum(1)
    assert found.longest == found.of_rows(1) == 4096
    assert sums.max() <= found.of_rows(8) < 8 * 4096 * 0.6
