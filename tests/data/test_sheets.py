import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from qpnet.data import limits
from qpnet.data.inputs import read_unlabelled
from qpnet.data.settings import DataSettings
from qpnet.data.sheets import escape, unescape, write_csv
from qpnet.errors import UserError

HEADER = ["id", "age", "dose", "smoker", "patient", "label"]
ROWS = [
    [str(n), str(20 + n), "" if n == 4 else str(n * 0.25 - 2), ["no", "yes"][n % 3 == 0], f"p{n // 2}", "AB"[n % 2]]
    for n in range(24)
]


def joined(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def changed(row, column, value):
    return [
        [value if (r, c) == (row, column) else cell for c, cell in enumerate(cells)] for r, cells in enumerate(ROWS)
    ]


CLEAN = joined([HEADER, *ROWS])
SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": joined([HEADER, *ROWS], ";").replace(".", ","),
    "quoted decimal commas": joined([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]]).replace(".", ","),
    "tabs": joined([HEADER, *ROWS], "\t"),
    "BOM and CRLF": "\ufeff" + joined([HEADER, *ROWS], end="\r\n"),
    "title": "Study, spring 2024\n\n" + CLEAN,
    "padded title": "Study,,,,,\nby,the,ward,staff,,\n,,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + joined([HEADER, *ROWS], ";"),
    "empty rows": joined([[], HEADER, [], *ROWS[:9], [], [""] * 6, [" "], *ROWS[9:], [], []]),
    "trailing separators": joined([HEADER, *ROWS], end=",,\n"),
    "spaces": joined([HEADER, *ROWS], " , ", " \n"),
    "NA": joined([HEADER, *changed(4, 2, "NA")]),
    "question mark": joined([HEADER, *changed(4, 2, " ? ")]),
    "label case": joined([HEADER, *changed(2, 5, " a ")]),
    "category case": joined([HEADER, *changed(1, 3, "NO")]),
    "role case": CLEAN.replace("patient,label", "Patient ID,Label"),
    "index column": joined([["", *HEADER], *([str(n * 7), *row] for n, row in enumerate(ROWS))]),
    "footer": CLEAN + ",756,18,,,Total\n\n,,,,,Source: ward 3\n",
    "unlabelled row": CLEAN + "24,50,1.0,no,p12,\n",
}


@pytest.fixture
def sheet(tmp_path):
    def write(text, name="sheet.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def assert_is_the_clean_table(dataset):
    assert list(dataset.table) == ["age", "dose", "smoker"]
    assert dataset.table["age"].tolist() == list(range(20, 44))
    np.testing.assert_array_equal(dataset.table["dose"], [np.nan if n == 4 else n * 0.25 - 2 for n in range(24)])
    assert dataset.table["smoker"].tolist() == [row[3] for row in ROWS]
    assert (dataset.classes, dataset.labels.tolist()) == (("A", "B"), [0, 1] * 12)
    assert dataset.patients.tolist() == [row[4] for row in ROWS]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(sheet, read, form):
    assert_is_the_clean_table(read(sheet(SAVED_AS[form])))


def test_a_workbook_reads_like_its_csv(tmp_path, read):
    book = openpyxl.Workbook()
    book.active.append(["About this study"])
    table = book.create_sheet()
    for row in [["Title"], [], HEADER, *([int(r[0]), int(r[1]), float(r[2]) if r[2] else None, *r[3:]] for r in ROWS)]:
        table.append(row)
    book.save(tmp_path / "book.xlsx")
    dataset = read(tmp_path / "book.xlsx")
    assert_is_the_clean_table(dataset)
    assert dataset.names[0] == "row 4"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (joined([HEADER, *changed(7, 2, "<0.5")]), "row 9, column 'dose': '<0.5'"),
        (joined([HEADER, *changed(7, 2, "inf")]), "row 9, column 'dose': 'inf'"),
        (joined([HEADER, *changed(7, 2, '"1,500"')]), "row 9, column 'dose': '1,500'.*thousands"),
        (joined([HEADER, *changed(7, 2, "1,5")]), "row 9 has 7 cells"),
        (CLEAN + joined(ROWS) * 50 + "1,2,3,no,p1,A,extra\n", "line 1226"),
        (CLEAN + joined(ROWS) * 50 + "1,2,high,no,p1,A\n", "row 1226, column 'dose': 'high'"),
        (CLEAN + CLEAN, "row 26, column 'age'"),
        (CLEAN.replace("label", "result"), "no column called label"),
        (CLEAN.replace("dose", "age"), "2 columns are called 'age'"),
        (CLEAN.replace("smoker", "split"), "row 2, column 'split': 'yes'"),
        (CLEAN.replace("label", "x").replace("dose", "label"), "measurements or ids"),
        (CLEAN.replace("no", "né").encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (joined([HEADER]), "no rows"),
        ("\n", "empty"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_table_that_cannot_be_trusted_is_refused_by_cause(sheet, read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(sheet(text))


@pytest.mark.parametrize("options", [{}, {"no_header": True}, {"no_header": True, "label": "3"}])
def test_a_table_without_a_header_keeps_its_first_row(sheet, read, options):
    dataset = read(sheet("?,1.5,2.0\n" + "".join(f"{n * n},0.1,{n % 2 * 2 + 2}\n" for n in range(19))), **options)
    assert (dataset.classes, dataset.table.shape) == (("2", "4"), (20, 2))
    assert dataset.table["column 2"][0] == 1.5


def test_numbers_are_read_exactly_at_any_scale(sheet, read):
    values = np.random.default_rng(0).normal(size=200) * 10.0 ** np.linspace(-300, 300, 200)
    text = "x,label\n" + "".join(f"{value!r},{n % 2}\n" for n, value in enumerate(values.tolist()))
    assert read(sheet(text)).table["x"].tolist() == values.tolist()


def test_columns_can_be_ignored_or_made_categorical(sheet, read):
    text = "stage,age,label\n" + "".join(f"{['1', '2', '3', '4a'][n % 4]},{n * n},{n % 2}\n" for n in range(20))
    table = read(sheet(text), categorical=("stage",), ignore_columns=("2",)).table
    assert {name: list(column.cat.categories) for name, column in table.items()} == {"stage": ["1", "2", "3", "4a"]}


def test_too_large_a_table_is_refused(sheet, read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    with pytest.raises(UserError, match="limit of 10"):
        read(sheet(CLEAN))


def test_written_features_with_a_label_are_a_table_not_a_manifest(tmp_path, read):
    values = np.random.default_rng(0).random((20, 64))
    rows = ([f"{n}.png", *row, ["=1+1", "-"][n % 2]] for n, row in enumerate(values.tolist()))
    write_csv(tmp_path / "f.csv", ["path", *(f"f {n}" for n in range(64)), "label"], rows)
    dataset = read(tmp_path / "f.csv")
    assert dataset.classes == ("-", "=1+1")
    assert np.array_equal(dataset.table, values)


def test_rows_to_predict_are_read_under_the_training_tables_names(sheet):
    new = sheet("Smoker;extra;AGE\nYES;x;41,5\n;y;\nsometimes;z;3\n")
    table = read_unlabelled(new, DataSettings(label="3"), ["age", "smoker"], {"smoker": ["no", "yes"]})
    smoker = pd.Categorical(["yes", None, "sometimes"], ["no", "yes", "sometimes"])
    pd.testing.assert_frame_equal(table, pd.DataFrame({"age": [41.5, None, 3], "smoker": smoker}, index=[2, 3, 4]))
    with pytest.raises(UserError, match=r"lacks columns.*'dose'"):
        read_unlabelled(new, DataSettings(), ["age", "dose"])
    bare = read_unlabelled(sheet("7,8\n"), DataSettings(label="1"), ["column 2", "column 3"], {})
    assert bare.to_dict("list") == {"column 2": [7], "column 3": [8]}


def test_a_manifest_gives_paths_splits_patients_masks_and_boxes(two_classes, sheet, read):
    header = "File;Finding;Set;Who;Hospital;mask;xmin;ymin;xmax;ymax;age"
    rows = [
        f"{label}\\{n}.png;{label};{'Test' if n < 2 else 'training'};0{n};north;a\\0.png;1;2;9,0;10;{n}"
        for label in "ab"
        for n in range(10)
    ]
    manifest = sheet("\n".join([header, *rows]))
    dataset = read(manifest, label="finding", patient_column="Who", source_column="5")
    assert dataset.names[10] == str(two_classes / "b/0.png")
    assert (dataset.refs[0].box, dataset.refs[0].mask) == ((1, 2, 9, 10), str(two_classes / "a/0.png"))
    assert set(dataset.patients[dataset.rows("test")]) == {"00", "01"}
    assert {name: column[3] for name, column in dataset.columns.items()} == {"age": "3", "source": "north"}
    assert read_unlabelled(manifest, DataSettings(), []) == dataset.refs
    assert len(read_unlabelled(sheet("path\na/1.png\nb/1.png\n"), DataSettings(label="finding"), [])) == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a/1.png,a,5,5,2,9", "row 3.*no crop box"),
        (",a,,,,", "row 3.*no file"),
        ("a/1.png,a,50,50,60,60", "holds nothing"),
        ("a/x.png,a,,,,", "x.png: no such file"),
    ],
)
def test_a_bad_manifest_row_is_named(two_classes, sheet, read, row, cause):
    with pytest.raises(UserError, match=cause):
        read(sheet(f"path,label,x0,y0,x1,y1\nb/1.png,b,,,,\n{row}\n"))


def test_text_that_looks_like_a_formula_stays_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", " =1", "'=1", "it's", "-1", 'a,"b"\n']
    write_csv(tmp_path / "out.csv", ["=name", "p"], ([text, -0.5] for text in texts))
    with open(tmp_path / "out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "p"]
    assert [row[0][0] == "'" for row in rows] == [True] * 7 + [False] * 3
    assert {row[1] for row in rows} == {"-0.5"}
    assert [unescape(row[0]) for row in rows] == [unescape(escape(text)) for text in texts] == texts


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_csv(tmp_path / "out.csv", ["a"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out.csv": "a\n1\n"}


def test_rows_with_one_id_stay_on_one_side(sheet, read):
    dataset = read(sheet("ID,x,label\n" + "".join(f"{n // 3},{n}.5,{n % 2}\n" for n in range(60))))
    assert (len(set(dataset.groups)), list(dataset.table)) == (20, ["x"])


@pytest.mark.parametrize(("first", "rows"), [("400,410,420,kind", 20), ("400,410,420,a", 21), (",,1,a", 21)])
def test_a_first_row_of_numbers_is_a_header_only_beside_a_name(sheet, read, first, rows):
    text = f"{first}\n" + "".join(f"{n * n},2,3,{'ab'[n % 2]}\n" for n in range(20))
    dataset = read(sheet(text), label="4")
    assert (dataset.classes, len(dataset)) == (("a", "b"), rows)
