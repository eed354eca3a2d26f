"""Texts, pairs of texts or conversations from a table. The task tokenises them."""

import hashlib
import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from torch.utils.data import StackDataset, Subset

from torchbed.data import hashes
from torchbed.data.described import Groups, Samples
from torchbed.data.splits import Fold, Folds, Repeats, Splitter
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.extras.huggingface.chats import checked_chat
from torchbed.extras.tables.cells import Cells, Notation
from torchbed.extras.tables.file import Dialect, TableFile
from torchbed.extras.tables.parsing import DateOrder, class_name, warn_of_twins
from torchbed.extras.text.data import read_prompts
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

File = Annotated[str | None, Role.INPUT_PATH, Role.SCORING]
Column = Annotated[str | int | None, Fixed("the weights and the scores rest on it")]
Fields = dict[str, Any]  # a list under `row`, and under the name of each column's field
INPUTS = ("text", "pair", "messages")
NOT_IN_CHATS = ("pair", "label", "response")


class TextTable(Data):
    """A batch is a dict of lists of strings, with the rows' numbers and labels as tensors."""

    def __init__(
        self,
        path: Annotated[str, Role.INPUT_PATH, Role.SCORING],
        val_path: File = None,
        test_path: File = None,
        text_column: Annotated[str | int, Fixed("the weights and the scores rest on it")] = "text",
        pair_column: Column = None,
        label_column: Column = "auto",
        response_column: Column = None,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.0,
        split_seed: Annotated[Count, Role.SPLIT] = 0,
        encoding: Annotated[str | None, Role.SCORING] = None,
        skip_rows: Annotated[Count, Role.SCORING] = 0,
        quoted: Annotated[bool, Role.SCORING] = True,
        batch_size: Positive = 16,
        drop_last: bool = False,
        group: Annotated[str | int | None, Role.SPLIT] = None,
        time: Annotated[str | int | None, Role.SPLIT] = None,
        folds: Folds = None,
        fold: Fold = None,
        independent_repeats: Repeats = None,
        messages_column: Column = None,
        header: Annotated[bool | None, Role.SCORING] = None,
        date_order: Annotated[DateOrder | None, Role.SCORING] = None,
    ) -> None:
        super().__init__(batch_size=batch_size, drop_last=drop_last)
        self.path, self.paths = path, {"test": test_path, "val": val_path}
        self.group, self.time, self.date_order = group, time, date_order
        self.dialect = Dialect(encoding, skip_rows, quoted, header)
        self.splitter = Splitter(
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            seed=split_seed,
            folds=folds,
            fold=fold,
            independent_repeats=independent_repeats,
        )
        if val_path and fold is not None:
            raise UsageError("data.fold takes the validation from data.path. Leave out val_path.")
        named = {"text": text_column, "pair": pair_column}
        named |= {"label": label_column, "response": response_column}
        self.columns = {field: str(name) for field, name in named.items() if name not in (None, "")}
        self.messages_column = messages_column

    def setup(self, trained_on: Spec | None) -> Spec:
        table = TableFile(self.path, self.dialect)
        self.columns = self._choose_columns(table)
        if not trained_on:
            for field, name in self.columns.items():
                table.refuse_doubtful_header(name, f"data.{field}_column")
        fields = _read(table, self.columns)
        spec: Spec = {
            "columns": self.columns,
            "checksum": _checksum(fields),
            "quoted": self.dialect.quoted,
        }
        if self.dialect.header is False:
            spec["width"] = len(table.names)
        if "label" in fields:
            classes = _classes(fields["label"], self.columns["label"])
            spec |= {"classes": classes, "num_classes": len(classes)}
        checksum, spec = spec["checksum"], trained_on or spec

        whole, given = _as_dataset(fields, spec, self.path), [*filter(self.paths.get, self.paths)]
        split = self.splitter.split(self, self._samples(table, whole, spec), given)
        if spec.get("checksum") != checksum:
            split.refuse_unless_recorded(self.path)
        self.train, self.val, self.test = (
            Subset(whole, places) if (places := split[stage].tolist()) else None
            for stage in ("train", "val", "test")
        )
        for stage in given:
            other = TableFile(path := str(self.paths[stage]), self.dialect)
            setattr(self, stage, own := _as_dataset(_read(other, self.columns), spec, path))
            split.add_given(stage, self._samples(other, own, spec, is_given=True))
        self._describe(table, fields)
        return spec

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        """A table with the training's text columns, or a .txt file with a text on each line."""
        columns = {field: x for field, x in spec["columns"].items() if field in INPUTS}
        if Path(path).suffix.lower() == ".txt" and "pair" not in columns:
            return read_prompts(path)
        try:
            table = TableFile(path, Dialect(quoted=spec["quoted"], header="width" not in spec))
            if len(table.names) != spec.get("width", len(table.names)):
                raise UsageError(f"{path} needs the training file's {spec['width']} columns.")
            return StackDataset(**_read(table, columns, needs_answers=False))
        except UsageError as error:
            raise UsageError(
                f"{error} No key of data applies to input=: change the file."
            ) from None

    def _choose_columns(self, table: TableFile) -> dict[str, str]:
        """Settles what the keys leave open."""
        columns, messages = dict(self.columns), self.messages_column
        if finds_label := columns.get("label") == "auto":
            del columns["label"]
        if messages is None and columns == {"text": "text"} and not table.find("text"):
            messages = "messages" if table.find("messages") else None
        if messages is not None:
            if others := [f"data.{field}_column" for field in NOT_IN_CHATS if field in columns]:
                raise UsageError(f"Conversations take no {others[0]}. Leave it out.")
            return {"messages": str(messages)}
        if finds_label and table.find("label") and "response" not in columns:
            columns["label"] = "label"
        return columns

    def _samples(self, table: TableFile, rows: Any, spec: Spec, is_given: bool = False) -> Samples:
        """Rows with the same text, or the same pair of texts, are copies."""
        fields, group = rows.datasets, str(self.group)
        texts = {name: hashes.of_texts(fields[name]) for name in fields.keys() & INPUTS}
        samples = Samples(len(rows), hashes.of_fields(texts), classes=spec.get("classes", ()))
        samples.source = self.path
        if "label" in fields:
            samples.targets = np.array(fields["label"])
        if self.group is not None and (not is_given or table.find(group)):
            names = _filled(table, group, "data.group")
            samples.groups = Groups.of(map(class_name, names))
        if self.time is not None and not is_given:
            cells = Cells(table, Notation(date_order=self.date_order))
            samples.times = cells.times(str(self.time), np.arange(len(rows)))
        return samples

    def _describe(self, table: TableFile, fields: Fields) -> None:
        splits = {"training": self.train, "validation": self.val, "test": self.test}
        sizes = ", ".join(f"{len(split):,} for {name}" for name, split in splits.items() if split)
        used = ", ".join(f"{field} from column {name}" for field, name in self.columns.items())
        taken = {str(x).casefold() for x in (*self.columns.values(), self.group, self.time)}
        unused = [name for name in table.names if name and name.casefold() not in taken]
        rest = f" Not used: {list_some(unused, 6)}." if unused else ""
        log.info("%s", printable(f"Rows: {sizes}. Taking {used}.{rest}"))
        if counts := Counter[str](fields.get("label", ())).most_common():
            shown = list_some([f"{name} ({count:,})" for name, count in counts], 10)
            log.info("%s", printable(f"{len(counts)} classes: {shown}."))


def _read(table: TableFile, columns: dict[str, str], needs_answers: bool = True) -> Fields:
    fields: Fields = {"row": table.row_numbers.tolist()}
    for field, name in columns.items():
        fields[field] = _filled(table, name, f"data.{field}_column", field == "messages")
    if "label" in fields:
        fields["label"] = [class_name(label) for label in fields["label"]]
    if "messages" in fields:
        places = (printable(f"In row {row} of {table.path}") for row in fields["row"])
        chats = zip(fields["messages"], places, strict=True)
        fields["messages"] = [checked_chat(*each, needs_answers) for each in chats]
    return fields


def _filled(table: TableFile, name: str, key: str, may_nest: bool = False) -> list[str]:
    texts = table.texts(table.column(name, key, may_nest)).tolist()
    cells = dict(zip(map(str, table.row_numbers), texts, strict=True))
    if empty := [row for row, text in cells.items() if not text.strip()]:
        raise UsageError(
            f"In {table.path}, {name} is empty in row {list_some(empty)}. Fill it in, or remove "
            "such rows."
        )
    merged = [row for row, text in cells.items() if "\n" in text and "\t" in text]
    if merged and table.separator == "\t":
        log.warning(
            "In %s, row %s has lines and tabs between quotes. If those are further rows, and the "
            "quotes plain text, set data.quoted=false.",
            *(printable(table.path), list_some(merged)),
        )
    return texts


def _classes(labels: list[str], column: str) -> list[str]:
    names = sorted(set(labels))
    warn_of_twins(names)
    try:
        numbers = {name: float(name.replace(",", ".")) for name in names}
    except ValueError:
        return names
    if len(names) > 10 and not all(number.is_integer() for number in numbers.values()):
        raise UsageError(
            f"{column} holds {len(names)} numbers with fractions, which name no classes. Set "
            "data.label_column to another, or to null for a language model. A regression needs "
            "a task of your own."
        )
    return sorted(names, key=numbers.__getitem__)


def _as_dataset(fields: Fields, spec: Spec, path: str) -> StackDataset[Any]:
    if "label" in fields:
        index_of = {name: index for index, name in enumerate(spec.get("classes", ()))}
        for row, label in zip(fields["row"], fields["label"], strict=True):
            if label not in index_of:
                raise UsageError(
                    printable(
                        f"Row {row} of {path} has the label {label}, which is none of the "
                        f"training's ({list_some([*index_of], 6)}). Correct it, or remove the row."
                    )
                )
        fields = {**fields, "label": [index_of[label] for label in fields["label"]]}
    return StackDataset(**fields)


def _checksum(fields: Fields) -> str:
    digest = hashlib.sha256()
    for text in fields.get("messages") or fields["text"]:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()[:16]
