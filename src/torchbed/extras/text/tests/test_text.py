"""A text file as sequences of characters."""

import random

import pytest

from torchbed.extras.text.data import Text
from torchbed.utils.errors import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_in_any_marked_encoding(tmp_path, encoding, line_end):
    text = "naïve 文字\nline two\n" * 20
    (tmp_path / "text").write_bytes(text.replace("\n", line_end).encode(encoding))
    data = Text(str(tmp_path / "text"), sequence_length=7, val_fraction=0, test_fraction=0)
    letters = data.setup(None)["vocabulary"]
    assert "".join(letters[i] for i in data.train.targets.flatten() if i >= 0) == text[1:]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_other_encodings_are_named_with_their_key(tmp_path, encoding):
    (tmp_path / "text").write_bytes(("caf" + "ée"[encoding != "cp1252"]).encode(encoding) * 30)
    with pytest.raises(UsageError, match=r"data\.encoding="):
        Text(str(tmp_path / "text")).setup(None)
    assert "c" in Text(str(tmp_path / "text"), encoding).setup(None)["vocabulary"]


def test_a_missing_file_and_a_model_for_images_are_refused(shell):
    shell.train("data=text", "data.path=nowhere.txt").is_refused("data.path=", "nowhere.txt")
    shell.train("data=text").is_refused("model")


@pytest.mark.parametrize("change", ["append", "other", "prepend", "cut", "insert"])
def test_a_changed_text_never_has_trained_text_in_its_held_out_end(tmp_path, change):
    old, new = ("".join(random.Random(seed).choices("abcd", k=4000)) for seed in (0, 1))
    (path := tmp_path / "a.txt").write_text(old)
    spec, later = (first := Text(str(path))).setup(None), Text(str(path))
    later.split_record = first.split_record
    texts = {"append": old + new, "other": new, "prepend": new + old, "cut": old[:3000]}
    path.write_text(texts.get(change, old[:1000] + new + old[1000:]))
    if change in ("append", "other"):
        later.setup(spec)
        assert "".join("abcd"[n] for n in later.val.inputs[0]) in new
    else:
        with pytest.raises(UsageError, match="trained on"):
            later.setup(spec)
