"""What tells a trainer that its batches' lengths will vary."""

import pytest

pytestmark = pytest.mark.extras
datasets = pytest.importorskip("datasets")

from yafsdp_compile.integrations.lengths import lengths_vary  # noqa: E402


@pytest.mark.parametrize(
    ("columns", "varies"),
    [
        ({"input_ids": [[1, 2], [3]]}, True),
        ({"prompt_ids": [[1], [2]], "chosen_ids": [[1, 2], [3]]}, True),
        ({"input_ids": [[1, 2], None, [3, 4]], "user_ids": [1, 2, 3], "words": [[], ["a"], []]}, False),
        ({"text": ["a", "bc"]}, False),
    ],
)
def test_stored_rows_are_read_without_the_users_transform(columns, varies):
    dataset = datasets.Dataset.from_dict(columns).with_transform(lambda _: pytest.fail("it ran"))
    assert lengths_vary(dataset) == varies
    assert not lengths_vary(dataset.with_format(None).to_iterable_dataset()) and not lengths_vary(None)
