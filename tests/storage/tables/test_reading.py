import datetime
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpfl import InputError
from mpfl.storage.tables import grids
from mpfl.storage.tables.reading import read_table
from mpfl.storage.tables.spec import TableSpec
from mpfl.storage.tables.spelling import read_number
from mpfl.storage.tables.times import read_time_of_day
from mpfl.storage.tables.writing import escape, unescape, write_csv

CLEAN = "unit,capacity,cost_slope\nÉvry 1,1200.5,0.25\nB,30,1.125\n"
READ = (["Évry 1", "B"], [1200.5, 30.0], [0.25, 1.125])
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def read(path, **options):
    table = read_table(TableSpec(path=path, **options), "unit", "capacity", "cost_slope")
    return table.names("unit", unique=True), *(column.tolist() for column in table.numbers("capacity", "cost_slope"))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="units.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


AS_SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": "unit;capacity;cost_slope\nÉvry 1;1.200,5;0,25\nB;30;1,125\n",
    "thousands spaces": "unit;capacity;cost_slope\nÉvry 1;1\u202f200,5;0,25\nB;30;1,125\n",
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "headings as words": CLEAN.replace("unit,capacity,cost_slope", "UNIT , Capacity (MW),Cost Slope [$/MW]"),
    "accents in headings": CLEAN.replace("unit,", "Unít,"),
    "separate accents": CLEAN.replace("É", "E\u0301"),
    "title": "Units, 2024\nexported by; someone\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "all quoted": '"unit";"capacity";"cost_slope"\n"Évry 1";"1200.5";"0.25"\n"B";"30";"1.125"',
    "other order and columns": ',cost_slope,note,capacity,unit\n0,0.25,"a,\nb",1200.5,Évry 1\n1,1.125,,3e1,B\n',
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_a_table_reads_the_same_however_it_was_saved(saved, text):
    assert read(saved(text)) == READ


REFUSED = [
    (CLEAN.replace("30", ""), "row 3, column 'capacity': the cell is empty"),
    ("Title\n\n" + CLEAN.replace("30", "n/a"), "row 5, column 'capacity': 'n/a' is not a number"),
    (CLEAN.replace("30", "NaN"), "row 3, column 'capacity': 'NaN' is not a number"),
    (CLEAN.replace("30", "1e999"), "row 3, column 'capacity'"),
    (CLEAN.replace("30", "3_0"), "row 3, column 'capacity'"),
    (CLEAN.replace("30", "30 MW"), "row 3, column 'capacity'"),
    (CLEAN.replace("30", '"3,5"'), "'3,5' is not a number with this table's decimal mark, '.'"),
    (CLEAN.replace("30", "3,5"), "row 3 has 4 cells, starting 'B', but the header has 3"),
    (CLEAN.replace("30,", ""), "row 3 has 2 cells"),
    (CLEAN.replace("B,", "Évry 1,"), "row 3, column 'unit': 'Évry 1' is also in row 2"),
    (CLEAN.replace("B,", "B\x1b[31m,"), "row 3, column 'unit': 'B\\x1b[31m' holds a control character"),
    (CLEAN + "Total,1230.5,1.375\n", "row 4, column 'unit': 'Total' looks like a row of totals"),
    (CLEAN.replace("B,", "Subtotal,1200.5,0.25\nB,"), "row 3, column 'unit': 'Subtotal' looks like a row of totals"),
    (CLEAN.replace("Évry", '"Évry'), "row 2: check the quotation marks"),
    (CLEAN.replace("capacity", "capacty"), "no column 'capacity'. Row 1 has 'unit', 'capacty', 'cost_slope'. Did you"),
    ("unit,capacity,cost_slope,Capacity\nA,1,2,3\n", "has 2 columns called 'capacity'"),
    ("unit;capacity;cost_slope\nA;1,250;3\n", "row 2, column 'capacity': '1,250' could be 1250 or 1.25"),
    ("unit;capacity;cost_slope\n1.1;1.250;3\n", "'1.250' could be 1.25 or 1250"),
    ("unit,capacity,cost_slope\n", "has no rows under its header"),
    ("", "holds no table"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(saved, text, message):
    with pytest.raises(InputError, match=f"units.csv.*{re.escape(message)}"):
        read(saved(text))


def test_options_settle_what_the_file_leaves_open(saved):
    doubtful = saved("unit;MW;cost_slope\nÉ;1,250;3\n", encoding="cp1252")
    options = {"encoding": "cp1252", "columns": {"capacity": "mw"}}
    assert read(doubtful, decimal=",", **options) == (["É"], [1.25], [3.0])
    assert read(doubtful, decimal=".", **options) == (["É"], [1250.0], [3.0])
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(doubtful)


def test_a_stated_encoding_may_have_a_byte_order_mark(saved):
    assert read(saved("\ufeff" + CLEAN, encoding="utf-16-le"), encoding="utf-16-le") == READ


def test_a_renamed_column_is_found_in_any_case_and_must_be_there(saved):
    path = saved(CLEAN.replace("capacity", "MW"))
    assert read(path, columns={"Capacity": "mw"}) == READ
    with pytest.raises(InputError, match="has no column 'CO2'"):
        read(path, columns={"capacity": "mw", "emissions": "CO2"})


def test_rows_above_the_header_are_reported(saved):
    [note] = read_table(TableSpec(path=saved("Units\nof 2024\n\n" + CLEAN)), "unit").notes
    assert "2 rows above the header in row 4" in note


def test_a_missing_file_gets_a_suggestion(saved):
    with pytest.raises(InputError, match=r"There is no file .*unit\.csv\. Did you mean 'units\.csv'"):
        read(saved(CLEAN).with_name("unit.csv"))


ROWS = [["Units"], [], ["Unit", "Capacity", "Cost slope"], ["Évry 1", 1200.5, 0.25], [], ["B", "30", 1.125]]


def test_the_sheet_that_has_the_columns_is_read(tmp_path):
    assert read(workbook(tmp_path / "a.XLSX", notes=[["about", "this"]], units=ROWS)) == READ

    both = workbook(tmp_path / "b.xlsx", old=ROWS[:4], new=ROWS, broken=[*ROWS, ["C", None, 1]])
    assert read(both, sheet="new") == READ
    with pytest.raises(InputError, match="Several sheets"):
        read(both)
    with pytest.raises(InputError, match="sheet 'broken', row 7, column 'Capacity': the cell is empty"):
        read(both, sheet="broken")
    with pytest.raises(InputError, match=r"no sheet 'New'.*Did you mean 'new'"):
        read(both, sheet="New")


def test_a_workbooks_times_and_dates_become_text(tmp_path):
    stored = [datetime.time(18, 30), datetime.timedelta(days=1), datetime.datetime(2024, 1, 31, 0, 59, 59, 998000)]
    table = read_table(TableSpec(path=workbook(tmp_path / "a.xlsx", a=[["a", "b", "c"], stored])), "a")
    assert table.numbers("a", "b", clock="ab") == [18.5, 24.0]
    assert table.texts("c") == ["2024-01-31 01:00:00"]


def test_a_workbooks_midnight_at_the_end_of_a_day_is_24(tmp_path):
    rows = [["a", "b"], [datetime.datetime(1900, 1, 1), 1]]
    assert read_table(TableSpec(path=workbook(tmp_path / "a.xlsx", a=rows)), "a").numbers("a", clock="a") == [24.0]


def test_a_row_of_formulas_without_values_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match="row 7, column 'Unit': the formula was never calculated"):
        read(workbook(tmp_path / "a.xlsx", units=[*ROWS, ['=A6&"2"', "=B6", "=C6"]]))

    book = openpyxl.load_workbook(workbook(tmp_path / "b.xlsx", units=ROWS))
    book.active["A7"].number_format = "0.00"
    book.save(tmp_path / "b.xlsx")
    assert read(tmp_path / "b.xlsx") == READ


def test_parquet_is_read_by_its_exact_name(tmp_path):
    columns = {"unit": READ[0], "capacity": READ[1], "Cost Slope": READ[2]}
    pd.DataFrame(columns).to_parquet(tmp_path / "a[1].parquet")
    pd.DataFrame(columns | {"capacity": None}).to_parquet(tmp_path / "a1.parquet")
    assert read(tmp_path / "a[1].parquet") == READ
    with pytest.raises(InputError, match="row 1, column 'capacity': the cell is empty"):
        read(tmp_path / "a1.parquet")


@pytest.mark.parametrize("kind", [Decimal, np.float32])
def test_a_typed_number_is_not_read_under_the_decimal_mark_of_text(tmp_path, kind):
    frame = pd.DataFrame({"unit": READ[0], "capacity": ["1200,5", "30"], "cost_slope": [kind("0.250"), kind("1.125")]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == READ
    assert read_table(TableSpec.model_validate(frame), "unit").numbers("capacity", "cost_slope")[1].tolist() == READ[2]


def test_a_formula_without_a_value_matters_only_in_a_column_that_is_used(tmp_path):
    path = workbook(tmp_path / "a.xlsx", units=[["unit", "capacity", "cost_slope", "check"], ["A", 0, 2, "=B2"]])
    assert read(path) == (["A"], [0.0], [2.0])
    with pytest.raises(InputError, match="row 2, column 'check': the formula was never calculated"):
        read_table(TableSpec(path=path), "unit").numbers("check", gaps=["check"])


def test_a_column_may_be_a_sum_or_a_constant_and_the_rest_are_noted(saved):
    path = saved("unit;old;new;fuel\nA;1,5;2;gas\nB;3;4;oil\n")
    columns = {"capacity": ["old", "NEW"], "cost_slope": 2}
    assert read(path, columns=columns) == (["A", "B"], [3.5, 7.0], [2.0, 2.0])
    table = read_table(TableSpec(path=path, columns=columns), "unit")
    table.numbers("capacity"), table.texts("unit"), table.note_unused()
    assert table.notes == [f"{path}: did not use 1 column: 'fuel'."]
    with pytest.raises(InputError, match="has no column 'newer'"):
        read(path, columns=columns | {"capacity": ["old", "newer"]})
    with pytest.raises(InputError, match="'old' cannot stand for both"):
        read(path, columns=columns | {"capacity": ["old", "old"]})


@pytest.mark.parametrize(
    ("row", "line", "kind"),
    [
        (2, ",MW,$/MW", "units"),
        (2, "name,[MW],-", "units"),
        (4, ",1230.5,", "totals"),
        (4, "Whole fleet (total),1230.5,0", "totals"),
        (2, "Gesamt,1230.5,0", "totals"),
        (4, "Total:,1230.5", "totals"),
    ],
)
def test_a_row_of_totals_or_units_is_named_and_can_be_skipped(saved, row, line, kind):
    lines = CLEAN.splitlines()
    path = saved("\n".join([*lines[: row - 1], line, *lines[row - 1 :]]))
    with pytest.raises(InputError, match=rf"row {row}\b.*looks like a row of {kind}.*skip_rows = \[{row}\]"):
        read(path)
    assert read(path, skip_rows=[row]) == READ


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.xls"])
def test_a_file_that_is_not_what_its_suffix_says_is_refused(saved, name):
    with pytest.raises(InputError, match=name):
        read(saved(CLEAN, name))


def test_columns_in_memory_are_checked_like_a_file():
    columns = {"unit": np.array([1, 2]), "capacity": np.array([1.0, np.nan], np.float32)}
    table = read_table(TableSpec.model_validate(columns), "unit")
    assert table.names("unit", unique=True) == ["1", "2"]
    with pytest.raises(InputError, match="row 2, column 'capacity'"):
        table.numbers("capacity")


def test_a_data_frame_keeps_long_numbers_and_its_missing_values_are_empty():
    frame = pd.DataFrame({"unit": pd.array([2**60, None, 2**60 + 1], "Int64"), "owner": pd.array(["A", None, None])})
    table = read_table(TableSpec.model_validate(frame), "unit")
    assert table.names("unit", unique=True) == [str(2**60), str(2**60 + 1)]
    with pytest.raises(InputError, match="row 3, column 'owner': the cell is empty"):
        table.names("owner", unique=False)


def test_limits_are_enforced(saved, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="limit of 2,000 columns"):
        read(saved("a," * 3000))
    monkeypatch.setattr(grids, "MAX_CELLS", 8)
    with pytest.raises(InputError, match="limit of 8 cells"):
        read(saved(CLEAN))
    monkeypatch.setattr(grids, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        read(saved(" " * (2 << 20)))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * (2 << 20))
    with pytest.raises(InputError, match="unpacks to more"):
        read(tmp_path / "a.xlsx")


@quick
@given(st.floats(-1e12, 1e12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_reads_back_in_any_convention(value, marks):
    written = f"{value:,.4f}".translate(str.maketrans(",.", marks))
    assert read_number(written, marks[1]) == float(f"{value:.4f}")


@pytest.mark.parametrize(
    ("text", "hours"), [("18:30", 18.5), ("6:30 PM", 18.5), ("12:15am", 0.25), ("12:00 p.m.", 12), ("07:00:36", 7.01)]
)
def test_times_of_day(text, hours):
    assert read_time_of_day(text) == pytest.approx(hours)


@quick
@given(st.text("=+-@' \ta1", max_size=5))
def test_no_text_is_written_as_a_formula_and_none_is_changed(text):
    assert not escape(text).lstrip(" ").startswith(("=", "+", "-", "@", "\t"))
    assert unescape(escape(text)) == text


def test_a_written_table_reads_back_exactly(tmp_path):
    rows = [("=1+1", -0.1, 1 / 3), ('a "b", c', 1e-300, 2.0)]
    write_csv(tmp_path / "a.csv", ["unit", "capacity", "cost_slope"], rows)
    assert "'=1+1,-0.1," in (tmp_path / "a.csv").read_text()
    assert list(zip(*read(tmp_path / "a.csv"), strict=True)) == rows
