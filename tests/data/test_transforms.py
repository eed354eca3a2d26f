"""Transforms of a set in memory."""

import parts
import pytest
import torch
from torchvision.transforms import v2

from torchbed.data.digits import Digits
from torchbed.data.images import ImageData
from torchbed.engine import UsageError


def whole(split):
    return split.load_batch(torch.arange(len(split)), torch.arange(len(split)) + 7)


@pytest.mark.parametrize("options", [{"transform": v2.RandomResizedCrop(16)}, {"image_size": 16}])
def test_a_set_in_memory_takes_the_size_of_a_transform_or_of_its_key(options):
    data, small = Digits(**options), Digits()
    assert data.setup(None)["input_shape"] == [1, 16, 16] and small.setup(None)
    enlarged = v2.Resize(16)(whole(small.val)[0])
    torch.testing.assert_close(whole(data.val)[0], enlarged, rtol=0, atol=3 / 255 / 0.5)


def test_a_set_with_a_setup_of_its_own_does_not_ignore_these_keys():
    class Own(ImageData):
        def setup(self, trained_on):
            self.train = parts.points()
            return self.describe([1, 2, 2], "abc", trained_on)

    assert parts.trainer().fit(parts.Toy(), Own()).global_step == 2
    with pytest.raises(UsageError, match="ignores folds"):
        parts.trainer().fit(parts.Toy(), Own(fold=1))
