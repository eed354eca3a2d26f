"""Tables as people save them."""

import csv
import json

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbed.engine import UsageError
from torchbed.extras.tables.file import Dialect, TableFile

TEXTS = ['He said "no", twice;\nthen left', "007", "n/a", "2020-01-01T01:02:03Z", "#1 'café' \\"]


def column(path, name="text", **dialect):
    file = TableFile(path, Dialect(**dialect))
    return file.texts(file.column(name, "key")).tolist()


def write_csv(path, texts, encoding="utf-8", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows([("id", "text"), *enumerate(texts)])
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_a_csv_file_keeps_its_text(tmp_path, encoding, separator):
    assert column(write_csv(tmp_path / "a [1].csv", TEXTS, encoding, delimiter=separator)) == TEXTS


@settings(max_examples=30)
@given(st.lists(st.text(" ,;\t\n\"'#\\aé", min_size=1), min_size=1, max_size=5))
def test_any_text_comes_back_from_a_csv_file(tmp_path_factory, texts):
    assert column(write_csv(tmp_path_factory.getbasetemp() / "any.csv", texts)) == texts


@pytest.mark.parametrize("text", ["a", "é"])
def test_a_path_is_neither_a_pattern_nor_a_partition(tmp_path, text):
    (folder := tmp_path / "text=other").mkdir()
    (folder / "a1.csv").write_text("text\nwrong\n")
    (path := folder / "a[1].csv").write_text(f"text\n{text}\n", "utf-8")
    assert column(path) == [text] and len(TableFile(path, Dialect()).columns) == 1


def test_json_lines_and_parquet_keep_their_text(tmp_path):
    rows = [{"text": text, "when": TEXTS[3], "mixed": "a", "list": [1]} for text in TEXTS]
    rows[0]["mixed"] = 1
    (lines := tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)), "utf-8-sig")
    assert column(lines) == TEXTS and column(lines, "when")[0] == TEXTS[3]
    assert column(lines, "mixed")[:2] == ["1", "a"]
    with pytest.raises(UsageError, match="holds lists"):
        column(lines, "list")
    duckdb.sql("select unnest(?) as text", params=[TEXTS]).write_parquet(f"{tmp_path}/a.parquet")
    assert column((tmp_path / "a.parquet").rename(tmp_path / "a [1].parquet")) == TEXTS


@pytest.mark.parametrize(
    ("content", "dialect", "expected"),
    [
        ("text\na, b\nc, d\n", {}, {2: "a, b", 3: "c, d"}),
        ("id; Text \n1;a\n;\n2;b\n\n", {}, {2: "a", 4: "b"}),
        ("Export,\n,\nid,text\n1,a\n", {"skip_rows": 2}, {4: "a"}),
        ('id\ttext\n1\t"a" b\n2\t"c\n', {"quoted": False}, {2: '"a" b', 3: '"c'}),
    ],
)
def test_rows_have_their_numbers_in_the_file(tmp_path, content, dialect, expected):
    (path := tmp_path / "a.csv").write_text(content)
    rows = TableFile(path, Dialect(**dialect)).row_numbers
    assert dict(zip(rows, column(path, **dialect), strict=True)) == expected


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"id,text\n1,a\n2,b, c\n3,d\n", "row 3 has 3 cells"),
        ("a.csv", b"Export\nid,text\n1,a\n", "data.skip_rows"),
        ("a.csv", b"Export,\nid,text\n1,a\n", "data.skip_rows"),
        ("a.tsv", b'id\ttext\n1\t"a" b\n', "data.quoted=false"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "data.quoted=false"),
        ("a.csv", b"id,texts\n1,a\n", "Did you mean texts"),
        ("a.csv", b"text,text\na,b\n", "2 columns"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "data.encoding"),
        ("a.csv", b"", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "can't be read"),
        ("a.parquet", b"PAR1", "can't be read"),
        ("a.xlsx", b"PK", "Save it as"),
    ],
)
def test_a_file_that_is_unclear_is_refused(tmp_path, name, content, words):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=words) as error:
        column(path)
    assert "DUCKDB" not in str(error.value) and "\n" not in str(error.value)
