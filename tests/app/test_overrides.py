"""A value is quoted only where Hydra's grammar rejects it."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from torchbed.app.overrides import parse, quote
from torchbed.utils.errors import UsageError

KEYS = st.sampled_from(["name", "data.root", "model.class_weights", "model.net.n_input"])


@given(KEYS, st.text("a1.,:{}[]()=' é/\\", min_size=1, max_size=8))
def test_what_hydra_reads_stays_and_the_rest_is_text_or_refused(key, value):
    try:
        expected = OverridesParser.create().parse_overrides([f"{key}={value}"])[0].input_line
    except HydraException:
        expected = None
    try:
        parsed = parse(f"{key}={value}")
    except UsageError:
        assert expected is None and ("," in value or value[0] in "[{'")
    else:
        assert parsed.input_line == expected if expected else parsed.value() == value


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("model.class_weights={cat:5}", {"cat": 5}),
        ("model.net.n_input=784", 784),
        ("name=lr=0.1 (2)", "lr=0.1 (2)"),
        ("data.root=${paths.data_dir}/café", "${paths.data_dir}/café"),
    ],
)
def test_a_value_is_a_value_whatever_its_key_is_called(typed, value):
    assert parse(typed).value() == value


@pytest.mark.parametrize("typed", ["name=é,b", "tags=[a,b", "seed=range(3", "name='a"])
def test_a_broken_sweep_or_list_does_not_become_text(typed):
    with pytest.raises(UsageError, match="can't be read"):
        parse(typed)


@given(st.lists(st.sampled_from([*"ab /\\'\"=,é1.-[(", "${"]), min_size=1).map("".join))
def test_a_suggested_value_reaches_the_config_as_it_was(text):
    config = OmegaConf.create({"key": parse(f"key={quote(text)}").value()})
    assert config.key == text
