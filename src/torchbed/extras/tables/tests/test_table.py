"""The recipe for tables: reading them, their features, and regression."""

import json
from functools import partial

import duckdb
import numpy as np
import pandas
import parts
import pytest
import torch
from harness import assert_identical, on_ranks, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, linear_model, metrics, preprocessing
from torch import nn
from torch.utils.data import TensorDataset

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data.custom import Custom
from torchbed.engine import UsageError
from torchbed.extras.tables.data import Table
from torchbed.extras.tables.regressor import Regressor
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier


def houses(size=60):
    generator = np.random.default_rng(0)
    area = generator.normal(1500, 400, size).round(2)
    columns = {
        "house_id": np.arange(size) * 7 % size,
        "area": np.where(np.arange(size) % 11 == 3, np.nan, area),
        "rooms": generator.integers(1, 6, size),
        "town": generator.choice(["Århus", "NA", "Bonn; Süd"], size),
        "garden": generator.random(size) < 0.5,
        "price": (area * 200 + generator.normal(0, 1e4, size)).round(1),
    }
    return pandas.DataFrame(columns)


def load(path, target="price", **options):
    data = Table(str(path), target, **{"regression": target == "price", **options})
    return data, data.setup(None)


def whole(split):
    return split.load_batch(*[torch.arange(len(split))] * 2)


def saved(tmp_path, frame, **options):
    frame.to_csv(path := tmp_path / "saved.csv", index=False, **options)
    return path


def test_features_are_fitted_on_the_training_rows_as_scikit_learn_would(tmp_path):
    data, spec = load(saved(tmp_path, frame := houses()))
    train = frame.iloc[data.train.places]
    assert [each["name"] for each in spec["columns"]] == ["area", "rooms", "town", "garden"]
    filled = frame.fillna(train.area.median())[["area", "rooms"]]
    scaled = preprocessing.StandardScaler().fit(filled.loc[train.index]).transform(filled)
    encoder = preprocessing.OneHotEncoder(sparse_output=False).fit(train[["town", "garden"]])
    hot = encoder.transform(frame[["town", "garden"]])
    expected = np.column_stack([scaled[:, 0], frame.area.isna(), scaled[:, 1], hot])
    for split in (data.train, data.val, data.test):
        inputs, targets = whole(split)
        np.testing.assert_allclose(inputs, expected[split.places], atol=1e-6)
        np.testing.assert_allclose(targets, frame.price[split.places], rtol=1e-7)
    assert (len(data.train), len(data.val), len(data.test)) == (43, 8, 9)
    assert spec["target_std"] == pytest.approx(train.price.std(ddof=0))


def as_spreadsheet(frame):
    text = frame.to_csv(index=False, sep=";", decimal=",", na_rep="n/a", lineterminator="\r\n")
    text = text.replace("True", "TRUE").replace("False", "FALSE").split("\r\n")
    return "\ufeff" + "\r\n".join(["price;;;;;", ";;;;;", *text[:9], ";;;;;", "", "  ", *text[9:]])


def with_thousands(frame):
    return frame.assign(area=frame.area.map("{:,.2f}".format)).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", as_spreadsheet),
        ("a.csv", with_thousands),
        ("a.csv", lambda frame: "sep=,\n" + frame.to_csv(na_rep=" NA ")),
        ("a.csv", lambda frame: frame.to_csv(index=False, decimal=",")),
        ("a.csv", lambda frame: frame.to_csv().replace("Å", "A\u030a")),
        ("a.tsv", lambda frame: frame.to_csv(index=False, sep="\t")),
        ("a.jsonl", lambda frame: frame.to_json(orient="records", lines=True)),
        ("a.parquet", None),
    ],
)
def test_each_way_to_save_it_gives_the_clean_files_batches(tmp_path, name, write):
    clean, spec = load(path := saved(tmp_path, houses()))
    if write:
        (tmp_path / name).write_bytes(write(houses()).encode())
    else:
        duckdb.read_csv(str(path)).write_parquet(str(tmp_path / name))
    data, other = load(tmp_path / name)
    assert other | {"decimal": "point"} == spec
    assert_identical(whole(data.train), whole(clean.train))


@settings(max_examples=15)
@given(
    st.lists(st.floats(-1e9, 1e9).map(lambda x: round(x, 3)), min_size=2, max_size=8),
    st.sampled_from([";", "\t", ","]),
    st.sampled_from([".,-", ",.-", ",\u202f\u2212", ", -", ".'-"]),
    st.sampled_from(["{:.3f}", "{:,.3f}", "{:,.0f}"]),
)
def test_a_number_is_read_rightly_or_refused(tmp_path_factory, numbers, separator, signs, form):
    marks, mark = str.maketrans(".,-", signs), signs[0]
    cells = [form.format(x) for x in numbers]
    frame = pandas.DataFrame({"x": [x.translate(marks) for x in cells], "price": f"0{mark}5"})
    path = saved(tmp_path_factory.mktemp("numbers"), frame, sep=separator)
    data, _ = load(path, val_fraction=0, test_fraction=0)
    assert data.train.raw[:, 0].tolist() == [float(x.replace(",", "")) for x in cells]


@pytest.mark.parametrize(
    ("text", "words", "fix", "expected"),
    [
        ("x;price\n1,234;1\n987;2", "data.decimal", {"decimal": "comma"}, [1.234, 987]),
        ("x;price\n1.234;1\n987;2", "data.decimal", {"decimal": "comma"}, [1234, 987]),
        ("x\tprice\n2.500\t1\n987\t2", "data.decimal", {"decimal": "comma"}, [2500, 987]),
        ("x,price\n1.5,1\nunknown,2", "row 3.*data.missing", {"missing": ["Unknown"]}, [1.5, None]),
        ("x,price\n1,1\n2,2\n3+,3", "data.categorical", {"categorical": ["x"]}, [0, 1, 2]),
        ("x,price\ninf,1\n2,2", "infinite", {"missing": ["inf"]}, [None, 2]),
        ("x,price\n12 kg,1\n13 kg,2", "12 kg", None, None),
        ("x,price\ncm,$\n1,1\n2,2", "row 2", None, None),
        ("x;price\n1,5;1\n2.5;2", "decimal mark", None, None),
        ("x,price\n1,1\n2,2\nTotal,3", "Row 4.*Remove it", None, None),
        ("k,x,price\n" + "a,1.5,2\nb,2.5,4\n" * 3 + "Suma,12,18", "Row 8.*sums", None, None),
        ("k,x,price\nAll,12,18\n" + "a,1.5,2\nb,2.5,4\n" * 3, "Row 2.*sums", None, None),
        ("x,x,price\n1,1,1\n2,2,2", "two columns x", None, None),
        ("x,prize\n1,1\n2,2", "Did you mean prize", None, None),
    ],
)
def test_what_is_unclear_is_refused_with_its_fix(tmp_path, text, words, fix, expected):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        load(path, val_fraction=0, test_fraction=0)
    if fix:
        data, _ = load(path, val_fraction=0, test_fraction=0, **fix)
        np.testing.assert_array_equal(data.train.raw[:, 0], np.array(expected, float))


def test_identifiers_are_left_out_aloud(tmp_path, caplog):
    rows = np.random.default_rng(0).permutation(60)
    others = {
        "no": rows.clip(1),
        "PATIENTID": rows // 2,
        "account": rows * 7919 + 10**7,
        "customerId": rows // 3,
    }
    others |= {"name": [f"n{x}" for x in rows]}
    others |= {"code": [f"{100 + x}-12-{4000 + x}" for x in rows]}
    others |= {"ticket": [f"{'A/5 ' * (x % 4 == 0)}{x * 977}" for x in rows.tolist()]}
    path = saved(tmp_path, houses().assign(**others, paid=rows * 97 + 10**5))
    assert [x["name"] for x in load(path)[1]["columns"]][4:] == ["paid"]
    assert (
        "Left out house_id, no, PATIENTID, account, customerId, name, code, ticket." in caplog.text
    )
    assert "paid has another whole number in about each row" in caplog.text
    columns = load(path, numeric=["no"], categorical=["name"], ignore=["paid"])[1]["columns"]
    assert [x["name"] for x in columns][4:] == ["no", "name"]


@pytest.mark.parametrize("form", ["CHF {}.00", "{}G", '="{}"', "tensor({}.5)", "1:0{}"])
def test_numbers_within_texts_become_categories_only_aloud(tmp_path, caplog, form):
    path = saved(tmp_path, houses().assign(x=[form.format(n % 3) for n in range(60)]))
    assert len(load(path, categorical=["x"])[1]["columns"][4]["categories"]) == 3
    assert "taken as categories" not in caplog.text
    assert len(load(path)[1]["columns"][4]["categories"]) == 3
    assert "x is taken as categories" in caplog.text


def test_a_few_notes_among_many_different_numbers_are_refused(tmp_path):
    cells = [f"see {n}" if n % 20 == 0 else n * 1.37 for n in range(60)]
    with pytest.raises(UsageError, match=r"row 2 .* x is .see 0"):
        load(saved(tmp_path, houses().assign(x=cells)))


@pytest.mark.parametrize("gap", ["", "NA", " n/a"])
@pytest.mark.parametrize("mark", ".,")
def test_numbers_below_the_first_rows_are_read_as_pandas_reads_them(tmp_path, gap, mark):
    frame = houses(300)[["area", "price"]]
    path = saved(tmp_path, frame, sep=";", decimal=mark, na_rep=gap)
    last = f"12{'.' if mark == ',' else ','}345{mark}5"
    for text, more in [(path.read_text(), []), (f"{path.read_text()}{last};1", [12345.5])]:
        path.write_text(text)
        data, _ = load(path, val_fraction=0, test_fraction=0)
        np.testing.assert_array_equal(data.train.raw[:, 0], [*frame.area, *more])
    path.write_text(f"{text}\nsoon;1")
    with pytest.raises(UsageError, match=r"row 303 .*soon"):
        load(path)


def test_a_file_without_a_header_needs_its_key(tmp_path):
    frame = houses()[["area", "price", "rooms"]]
    clean, _ = load(saved(tmp_path, frame))
    path = saved(tmp_path, frame, header=False)
    for target in (1, 2, "price"):
        with pytest.raises(UsageError, match=r"data\.header=false"):
            load(path, target, regression=True)
    data, spec = load(path, 1, regression=True, header=False)
    with pytest.raises(UsageError, match=r"data\.header=false"):
        load(saved(tmp_path, houses(), header=False), "Århus")
    assert_identical(whole(data.train), whole(clean.train))
    for columns in (["area", "price", "rooms"], ["area", "rooms"]):
        new = Table.read_inputs(
            str(saved(tmp_path, frame[columns], header=False)), spec, header=False
        )
        np.testing.assert_array_equal(new.raw, frame[["area", "rooms"]])
    with pytest.raises(UsageError, match="has 6 columns"):
        Table.read_inputs(str(saved(tmp_path, houses(), header=False)), spec, header=False)
    path = saved(tmp_path, frame.rename(columns={"price": 2024}))
    assert_identical(whole(load(path, 2024, regression=True, header=True)[0].val), whole(clean.val))


def test_new_rows_that_show_no_decimal_mark_may_have_the_trainings(tmp_path):
    def read(text, spec):
        (path := tmp_path / "new.csv").write_text(text)
        return Table.read_inputs(str(path), spec).raw.item()

    frame = houses()[["area", "price"]]
    point = load(saved(tmp_path, frame))[1]
    comma = load(saved(tmp_path, frame, sep=";", decimal=","))[1]
    assert (read("a,area\n1,2.500", point), read("a;area\n1;2.500", comma)) == (2.5, 2500)
    for text, spec in [("a\tarea\n1\t2.500", comma), ("a;area\n1;2.500", point)]:
        with pytest.raises(UsageError, match=r"data\.decimal"):
            read(text, spec)


def test_a_test_file_with_the_trainings_groups_gets_a_warning(tmp_path, caplog):
    frame = houses().assign(street=np.arange(60) // 4)
    frame[42:].to_csv(test := tmp_path / "test.csv", index=False)
    assert len(load(saved(tmp_path, frame[:42]), group="street", test_path=str(test))[0].test) == 18
    assert "the test split and the training both have 10." in caplog.text


def test_codes_that_differ_only_in_zeros_are_merged_aloud(tmp_path, caplog):
    path = saved(tmp_path, houses().assign(code=["250.0", "250.00", "250.1"] * 20))
    assert load(path, categorical=["code"])[1]["columns"][4]["categories"] == ["250", "250.1"]
    assert "In code, 250.0 and 250.00 count as one" in caplog.text


def test_a_quantity_is_no_class_and_a_row_needs_a_target(tmp_path, caplog):
    path = saved(tmp_path, houses().assign(rooms=lambda x: x.rooms.mask(x.index == 4)))
    with pytest.raises(UsageError, match="model=regressor"):
        load(path, regression=False)
    data, spec = load(path, "rooms")
    assert spec["classes"] == list("12345") and "Left out row 6" in caplog.text
    assert len(data.train) + len(data.val) + len(data.test) == 59


def test_folds_keep_groups_together_and_leave_the_test_alone(tmp_path):
    frame = houses(120).assign(street=np.arange(120) // 4)
    sets = [load(saved(tmp_path, frame), "garden", group="street", fold=k) for k in range(5)]
    test = sets[0][0].test.places.tolist()
    assert sorted([*test, *(n for data, _ in sets for n in data.val.places)]) == [*range(120)]
    for data, spec in sets:
        streets = [set(frame.street[x.places]) for x in (data.train, data.val, data.test)]
        assert sum(map(len, streets)) == 30 and data.test.places.tolist() == test
        assert "street" not in [column["name"] for column in spec["columns"]]


def fit_regression(path):
    task, data = Regressor(MLP), Table(str(path), "price", batch_size=7)
    scores = parts.trainer(max_epochs=3).fit(task, data, seed=0).metrics
    inputs, targets = whole(data.test)
    return scores, task.predict_step((inputs, targets)).detach(), targets.double()


@pytest.mark.parametrize(("ranks", "offset"), [(1, 1e13), (2, 0)])
def test_a_regressions_scores_are_scikit_learns_in_the_targets_units(tmp_path, ranks, offset):
    path = saved(tmp_path, houses().assign(price=lambda x: x.price + offset))
    scores, predictions, targets = on_ranks(ranks, fit_regression, path)[0]
    names = {"mae": "mean_absolute_error", "rmse": "root_mean_squared_error", "r2": "r2_score"}
    for name, function in names.items():
        expected = getattr(metrics, function)(targets, predictions)
        assert scores[f"test/{name}"] == pytest.approx(expected, rel=1e-5)
    assert predictions.mean().item() - offset == pytest.approx(3e5, rel=0.2)


def test_a_regression_on_a_dataset_trains_as_a_plain_loop():
    inputs = parts.points().tensors[0]
    data, net = Custom(TensorDataset(inputs, inputs[:, :3] * 5), val_fraction=0), parts.small_net()
    task = Regressor(parts.small_net(), optimizer=partial(torch.optim.SGD, lr=0.1))
    parts.trainer().fit(task, data, seed=0)
    for _ in range(2):
        net.zero_grad()
        nn.functional.mse_loss(net(inputs), inputs[:, :3] * 5).backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    torch.testing.assert_close(task.net.state_dict(), net.state_dict())
    with pytest.raises(UsageError, match="one output per target"):
        parts.trainer().fit(Regressor(MLP), data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["breast_cancer", "diabetes"])
def test_five_folds_score_about_as_well_as_a_linear_model(tmp_path, kind):
    frame = getattr(datasets, f"load_{kind}")(as_frame=True).frame
    is_regression, ours, theirs = kind == "diabetes", [], []
    for fold in range(5):
        data = Table(str(saved(tmp_path, frame)), "target", fold=fold)
        task = (Regressor if is_regression else Classifier)(MLP)
        options = {"folder": tmp_path / str(fold), "callbacks": [ModelCheckpoint()], "seed": 0}
        scores = parts.trainer(max_epochs=20).fit(task, data, **options).metrics
        ours.append(scores["val/r2" if is_regression else "val/acc"])
        linear = linear_model.Ridge() if is_regression else linear_model.LogisticRegression()
        theirs.append(linear.fit(*whole(data.train)).score(*whole(data.val)))
    assert np.mean(ours) >= np.mean(theirs) - 0.02


def test_new_rows_and_the_export_get_the_tests_predictions(shell):
    path = saved(shell.folder, frame := houses())
    options = ("data=table", f"data.path={path}", "data.target=price", "model=regressor")
    output = shell.train(*options, "trainer.max_epochs=2", "hydra.run.dir=run").succeeds()
    assert "43 for training" in output and "3 categories" in output
    shell.eval("ckpt_path=run", "mode=predict", "hydra.run.dir=test").succeeds()
    path.unlink()
    new = frame.drop(columns="price").iloc[::-1, ::-1].assign(prediction="=1")
    new = pandas.concat([new, new[:1].assign(town="Oslo", house_id=-1)])
    saved(shell.folder, new.rename(columns=str.title), sep=";", decimal=",", encoding="cp1252")
    typed = ("mode=predict", f"input={path}", "data.encoding=cp1252", "hydra.run.dir=new")
    exporting = shell.eval("ckpt_path=run", "mode=export", "hydra.run.dir=export")
    assert "town has Oslo" in shell.eval("ckpt_path=run", *typed).succeeds()
    rows = {row["House_Id"]: row for row in rows_of(shell.folder / "new/predictions.csv")}
    assert len(rows) == 61 and rows["0"]["Prediction"] == "'=1"

    exporting.succeeds()
    files = {"spec.json": ""}
    model = torch.export.load(shell.folder / "export/model.pt2", extra_files=files).module()
    columns = json.loads(files["spec.json"])["columns"]
    for row in rows_of(shell.folder / "test/predictions.csv"):
        expected = pytest.approx(float(row["prediction"]), rel=1e-5)
        assert float(rows[row["house_id"]]["prediction"]) == expected
        raw = [float(row["area"] or "nan"), float(row["rooms"])]
        raw += [columns[2]["categories"].index(row["town"]), row["garden"] == "True"]
        assert model(torch.tensor([raw] * 2))[0].item() == expected
    saved(shell.folder, frame.drop(columns="rooms"))
    shell.eval("ckpt_path=run", "mode=predict", f"input={path}").is_refused("column rooms")


@pytest.mark.parametrize(
    ("ending", "spell"),
    [
        ("csv", lambda days: days.strftime("%Y-%m-%d")),
        ("csv", lambda days: days.strftime("%Y/%m/%d %H:%M")),
        ("csv", lambda days: days.strftime("%Y-%m")),
        ("csv", lambda days: days.strftime("%Y%m%d")),
        ("csv", lambda days: (days + pandas.Timedelta(days=14)).strftime("%d.%m.%Y")),
        ("jsonl", lambda days: days.strftime("%Y-%m-%dT%H:%M:%S+02:00")),
        ("parquet", lambda days: days),
    ],
)
def test_the_latest_rows_are_held_out_for_the_validation_too(tmp_path, ending, spell):
    order = np.random.default_rng(0).permutation(60)
    frame = houses().assign(
        sold=spell(pandas.date_range("2020-01-01", periods=60, freq="MS"))[order]
    )
    if ending == "parquet":
        duckdb.from_df(frame[["price", "area", "sold"]]).write_parquet(str(tmp_path / "a.parquet"))
    else:
        frame.to_csv(tmp_path / "a.csv", index=False)
        frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    data = Table(str(tmp_path / f"a.{ending}"), "price", regression=True, time="sold")
    data.setup(None)
    found = [sorted(order[split.places]) for split in (data.train, data.val, data.test)]
    assert found == [[*range(43)], [*range(43, 51)], [*range(51, 60)]]


@pytest.mark.parametrize(
    ("cell", "words"), [("04/03/01", "row 9 .* is .04/03/01"), ("", "row 9 .* is empty")]
)
def test_a_time_that_is_missing_or_ambiguous_is_refused(tmp_path, cell, words):
    frame = houses().assign(sold=["2020-01-01"] * 7 + [cell] + ["2021-01-01"] * 52)
    with pytest.raises(UsageError, match=words):
        Table(str(saved(tmp_path, frame)), "price", regression=True, time="sold").setup(None)


def test_rows_that_a_test_file_shares_are_counted_and_it_leaves_the_validation_as_it_was(
    tmp_path, caplog
):
    (data := Table(path := str(saved(tmp_path, houses())), "price", regression=True)).setup(None)
    again = Table(path, "price", path, regression=True)
    again.split_record = data.split_record
    again.setup(None)
    assert again.val.places.tolist() == data.val.places.tolist() and len(again.test) == 60
    assert f"{len(data.train)} of 60 samples of the test split are in the training" in caplog.text
