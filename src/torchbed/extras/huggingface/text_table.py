"""Texts from a table, with a label or a response for each. The task tokenises them."""

import hashlib
import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from torch.utils.data import StackDataset, Subset

from torchbed.data.splits import hold_out
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.extras.tables.file import Dialect, TableFile, class_name, warn_of_twins
from torchbed.extras.text.data import read_prompts
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

File = Annotated[str | None, Role.INPUT_PATH, Role.SCORING]
Column = Annotated[str | None, Fixed("the weights and the scores rest on it")]
Fields = dict[str, Any]  # lists: `row`, `text`, and any of `pair`, `label` and `response`


class TextTable(Data):
    """A batch is a dict of lists of strings, with the rows' numbers and labels as tensors."""

    def __init__(
        self,
        path: Annotated[str, Role.INPUT_PATH, Role.SCORING],
        val_path: File = None,
        test_path: File = None,
        text_column: Annotated[str, Fixed("the weights and the scores rest on it")] = "text",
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
    ) -> None:
        super().__init__(batch_size=batch_size, drop_last=drop_last)
        self.path, self.paths = path, {"test": test_path, "val": val_path}
        self.fractions = {"test": test_fraction, "val": val_fraction}
        self.split_seed, self.dialect = split_seed, Dialect(encoding, skip_rows, quoted)
        named = {"text": text_column, "pair": pair_column}
        named |= {"label": label_column, "response": response_column}
        self.columns = {field: name for field, name in named.items() if name}

    def setup(self, trained_on: Spec | None) -> Spec:
        table = TableFile(self.path, self.dialect)
        if self.columns.get("label") == "auto":
            del self.columns["label"]
            if table.has("label") and "response" not in self.columns:
                self.columns["label"] = "label"
        fields = _read(table, self.columns)
        spec: Spec = {
            "columns": self.columns,
            "checksum": _checksum(fields),
            "quoted": self.dialect.quoted,
        }
        if "label" in fields:
            classes = _classes(fields["label"], self.columns["label"])
            spec |= {"classes": classes, "num_classes": len(classes)}
        if trained_on and trained_on.get("checksum") != spec["checksum"]:
            log.warning(
                "%s has other rows than the run had, so rows that it trained on may be scored.",
                printable(self.path),
            )
        spec = trained_on or spec

        self.train = _as_dataset(fields, spec, self.path)
        for stage, path in self.paths.items():
            if path:
                split = _as_dataset(_read(TableFile(path, self.dialect), self.columns), spec, path)
                setattr(self, stage, split)
            elif self.fractions[stage]:
                self._hold_out(stage, round(self.fractions[stage] * len(fields["row"])))
        self._describe(table, fields)
        return spec

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        """A table with the training's text columns, or a .txt file with a text on each line."""
        columns = {field: x for field, x in spec["columns"].items() if field in ("text", "pair")}
        if Path(path).suffix.lower() == ".txt" and "pair" not in columns:
            return read_prompts(path)
        try:
            table = TableFile(path, Dialect(quoted=spec["quoted"]))
            return StackDataset(**_read(table, columns))
        except UsageError as error:
            raise UsageError(
                f"{error} No key of data applies to input=: change the file."
            ) from None

    def _hold_out(self, stage: str, count: int) -> None:
        size, key = len(self.train), f"data.{stage}_fraction"
        kept, held = hold_out(size, max(count, 1) / size, self.split_seed, key)
        setattr(self, stage, Subset(self.train, held.tolist()))
        self.train = Subset(self.train, kept.tolist())

    def _describe(self, table: TableFile, fields: Fields) -> None:
        splits = {"training": self.train, "validation": self.val, "test": self.test}
        sizes = ", ".join(f"{len(split):,} for {name}" for name, split in splits.items() if split)
        used = ", ".join(f"{field} from column {name}" for field, name in self.columns.items())
        taken = {name.casefold() for name in self.columns.values()}
        unused = [name for name in table.names if name and name.strip().casefold() not in taken]
        rest = f" Not used: {list_some(unused, 6)}." if unused else ""
        log.info("%s", printable(f"Rows: {sizes}. Taking {used}.{rest}"))
        if counts := Counter[str](fields.get("label", ())).most_common():
            shown = list_some([f"{name} ({count:,})" for name, count in counts], 10)
            log.info("%s", printable(f"{len(counts)} classes: {shown}."))


def _read(table: TableFile, columns: dict[str, str]) -> Fields:
    fields: Fields = {}
    for field, name in columns.items():
        cells = table.texts(name, f"data.{field}_column")
        if not cells:
            raise UsageError(f"{table.path} has no rows.")
        if empty := [str(row) for row, text in cells.items() if not text.strip()]:
            raise UsageError(
                f"In {table.path}, {name} is empty in row {list_some(empty)}. Fill it in, or "
                "remove such rows."
            )
        fields["row"], fields[field] = [*cells], [*cells.values()]
    if "label" in fields:
        fields["label"] = [class_name(label) for label in fields["label"]]
    return fields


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
    for text in fields["text"]:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()[:16]
