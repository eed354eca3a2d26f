import pytest
from torch import nn

from torchbed.utils.calls import build
from torchbed.utils.errors import UsageError


def test_a_missing_argument_is_refused_with_the_names_that_are_filled_in():
    assert build("model.net", nn.Linear, 2, out_features=3, other=4).weight.shape == (3, 2)
    with pytest.raises(UsageError, match=r"model\.net: .*'out_features'.*: num_classes"):
        build("model.net", nn.Linear, 2, num_classes=3)
