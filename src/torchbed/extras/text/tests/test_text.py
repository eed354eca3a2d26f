"""A text file as sequences of characters."""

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
