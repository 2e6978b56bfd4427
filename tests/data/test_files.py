import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from torchsysid import read_csv
from torchsysid.data.files import MAX_BYTES

NAN = float("nan")
CLEAN = "t,flow_rate,y\n0,1234.5,-0.25\n0.5,2,\n2,1.125,3e-2\n"
SAVED = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "aligned columns": "  t  flow_rate  y\n  0  1234.5  -0.25\n0.5  2  NA  \n  2  1.125  3e-2\n",
    "numpy's header": "# t flow_rate y\n0 1234.5 -0.25\n0.5 2 nan\n2 1.125 3e-2\n",
    "quoted decimal commas": 't,flow_rate,y\n0,"1234,5","-0,25"\n"0,5",2,\n2,"1,125",3e-2\n',
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": "t;flow_rate;y\n0;1.234,5;-0,25\n0,5;2;\n2;1,125;3E-02\n",
    "thousands spaces": "t;flow_rate;y\n0;1\xa0234,5;\u22120,25\n0,5;2;-\n2;1,125;0,03\n",
    "title": "Reactor 3, second week, pump on, valve open\n\n" + CLEAN,
    "padded title": "Reactor 3,,\n,,\n" + CLEAN,
    "settings": "Rate,10\nT,25\nOperator,Kim\n" + CLEAN,
    "comments": "# t, in seconds, from the start, of the run\n" + CLEAN.replace("\n2,", "\n# refill\n2,"),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "group names": "Clock,Values,\n" + CLEAN,
    "units": CLEAN.replace("y\n", "y\n[s],m3/h,1/s\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "footnote": CLEAN + "\nSource: our lab\n",
    "other names": CLEAN.replace("t,flow_rate,y", " T , Flow Rate,Y "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "no trailing delimiter": CLEAN.replace("2,\n", "2\n"),
    "pandas' index": ",t,flow_rate,y\n0,0,1234.5,-0.25\n1,0.5,2,\n2,2,1.125,3e-2\n",
    "notes": 't,flow_rate,y,note\n0,1234.5,-0.25,"a; b,\nc"\n0.5,2,#N/A,5" pipe; 2 of 3\n2,1.125,3e-2,1\n',
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "run.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_csv(path, **options)

    return read


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, text):
    data = read(text)
    assert_array_equal(data.times, [0, 0.5, 2])
    assert_array_equal(data.column("flow_rate"), [1234.5, 2, 1.125])
    assert_array_equal(data.column("y"), [-0.25, NAN, 0.03])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_usual_encodings_need_no_option(read, encoding):
    data = read("t;experiment;µ °C\n0;Süd;1,5\n".encode(encoding))
    assert (data.experiments, data.column("µ °C")[0]) == (["Süd"], 1.5)


def test_another_encoding_is_an_option(read):
    assert read("t,шаг\n0,1\n".encode("cp1251"), encoding="cp1251").columns == ["t", "шаг"]
    with pytest.raises(LookupError):
        read(CLEAN, encoding="utf-9")


def test_an_open_file_is_read():
    for file in io.StringIO(CLEAN), io.BytesIO(CLEAN.encode()):
        assert_array_equal(read_csv(file).times, [0, 0.5, 2])


def test_numbers_come_back_to_the_last_bit(read):
    y = np.random.default_rng(0).standard_normal(200) * 10.0 ** np.arange(-100, 100)
    frame = pd.DataFrame({"t": range(200), "y": y})
    for options in {}, {"sep": ";", "decimal": ","}:
        assert_array_equal(read(frame.to_csv(**options)).column("y"), y)


@pytest.mark.parametrize(
    ("text", "options", "value"),
    [
        ("t,y\n0,1.234\n", {}, 1.234),
        ("t;y\n0;1,234\n", {}, 1.234),
        ("t;y\n0,5;1.234\n", {}, 1234),
        ("t;y\n0.5;1.234\n", {}, 1.234),
        ('t,y\n0.5,"1,234"\n', {}, 1234),
        ("t;y\n0;1.234\n", {"decimal": ","}, 1234),
        ("t;y\n0;1.234\n", {"decimal": "."}, 1.234),
    ],
)
def test_the_rest_of_the_file_settles_a_mark_before_three_digits(read, text, options, value):
    assert read(text, **options).column("y")[0] == value


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("1 2", [1, 2]),
        ("01 02", [1, 2]),
        ("1.1 1.10", ["1.1", "1.10"]),
        ("NA EU", ["NA", "EU"]),
        ("#1 #2", None),
    ],
)
def test_labels_stay_apart(read, cells, labels):
    first, second = cells.split()
    assert read(f"experiment,t\n{first},0\n{second} ,0\n").experiments == (labels or [first, second])


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y"),
        *("%m/%d/%y", "%d-%m-%Y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y", "%a, %d %b %Y"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y, %H:%M:%S"),
    ],
)
def test_dates_in_any_spelling_give_the_same_times(read, spelling):
    dates = pd.to_datetime(["1999-12-31 15:30", "2000-01-02 09:30", "2000-03-01 15:30"])
    data = read("t,y\n" + "".join(f'"{date:{spelling}}",1\n' for date in dates))
    assert_allclose(data.times, [0, 1.75 if "%M" in spelling else 2, 61])


def test_one_label_in_two_encodings_of_an_accent_is_one_experiment(read):
    assert read("experiment,t\nS\xfcd,0\nSu\u0308d,1\n").experiments == ["S\xfcd"]


@pytest.mark.parametrize("slip", ["LOW", "low.", "\uff4cow"])
def test_a_label_that_one_row_misspells_is_pointed_out(read, slip):
    with pytest.warns(UserWarning, match=r"line 2 .* only this row .* belongs to 'low'"):
        assert read(f"experiment,t\n{slip},0\nlow,1\nlow,2\n").experiments == [slip, "low"]


def test_summer_time_adds_no_hour(read):
    assert_allclose(read("t\n2024-03-31T01:00+01:00\n2024-03-31T04:00+02:00\n").times, [0, 2 / 24])


def test_date_format_settles_an_ambiguous_date(read):
    text = "t,y\n01/02/2024 10:00,1\n01/03/2024 10:00,2\n"
    with pytest.raises(ValueError, match=r"line 2 .* ambiguous.*date_format='%d/%m/%Y %H:%M' or"):
        read(text)
    assert read(text, date_format="%d/%m/%Y %H:%M").times[1] == 29
    assert read(text, date_format="%m/%d/%Y %H:%M").times[1] == 1


def test_without_times_a_row_of_empty_cells_is_a_step(read):
    assert_array_equal(read("Title\nx,y\n1,2\n,\n\n3,4\n,\n", time=None).column("y"), [2, NAN, 4])
    assert_array_equal(read('Title\ny\n1\n""\n3\n\n', time=None).column("y"), [1, NAN, 3])
    with pytest.raises(ValueError, match=r"line 3 .* is empty.*Write NA"):
        read("y\n1\n\n3\n", time=None)


def test_one_column_may_have_decimal_commas(read):
    assert_array_equal(read("y\n1,5\n2,25\n", time=None).column("y"), [1.5, 2.25])


def test_options_overrule_the_search_for_the_table(read):
    data = read("t:old:older\n1:2:3\nt:y\n0:5\n", delimiter=":", header_line=3)
    assert data.to_frame().to_dict("list") == {"t": [0], "y": [5]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nt;y\n0;1,5\n\n1;<0,1\n", "column 'y', line 6 of run.csv: .* found '<0,1'"),
        ("t,y\n0,n.d.\n1,2\n", "line 2 .* found 'n.d.'"),
        ("t,y\n0,1\n1,#DIV/0!\n", "line 3 .* found '#DIV/0!'"),
        ("t,y\n0,1_2\n", "found '1_2'"),
        ("t,y\n0,1e999\n", "found inf"),
        (
            "t;y\n0;1.234\n",
            "'1.234' is ambiguous. Pass decimal='.' if it is 1.234, or decimal=',' if it is 1234",
        ),
        ("t\ty\n0\t1,234\n", "'1,234' is ambiguous"),
        ('t,y,wells\n0,1.234,"1,2"\n', "'1.234' is ambiguous"),
        ("t;y\n0;1,5\n1;2.5\n", "line 3 .* another decimal mark"),
        ("t,y\n0,1,5\n", "line 2 .* has 3 cells, but the header on line 1 has 2"),
        ("t,y,\n0,1,5,\n", "line 2 .* has 4 cells"),
        ("t x y\n0 1 2\n1   3\n", "line 3 .* has 2 cells"),
        ('t,y,note\n0,1,"open\n1,2,b\n', "line 2 .* Check its quotes"),
        ("t,y,y\n0,1,2\n", "'y' is ambiguous"),
        ("t,y\n0,1\nt,y\n0,2\n", "line 3 .* found 't'"),
        ("experiment,t,y\na,1,1\na,2,2\nTotal,3,3\n", "line 4 .* is a summary"),
        ("experiment,t,y\na,1,1\n,2,2\n", "line 3 .* label is missing"),
        ("t,y\n0,1\n,2\n", "line 3 .* the time is missing"),
        ("t,y\n13/01/2024,1\n01/14/2024,2\n", "is not a date in the form of the column"),
        ("t,y\n2024-02-28,1\n2024-02-30,2\n", "line 3 .* '2024-02-30' is not a date"),
        ("t,y\n45/45/2024,1\n", "line 2 .* is not a date"),
        ("t,y\n31.12.68,1\n01.01.69,2\n", "century"),
        ("t,y\n10:30,1\n", "clock time"),
        ("Title\nyear;y\n1900;1,5\n", r"no column 't'. Its columns are \['year', 'y'\]"),
        ("0,1\n1,2\n", "no row of column names"),
        ("t,y\n", "no rows of data"),
        ("experiment,t,y\n", "no rows of data"),
        ("\n\n", "is empty"),
        (b"", "is empty"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not text. Save a spreadsheet as CSV"),
    ],
)
def test_a_faulty_or_ambiguous_file_names_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content).column("y")


def test_a_fault_in_a_column_that_is_not_used_is_harmless(read):
    assert read("t;y;batch;note\n0;1;1.234;1\n1;2;2.345;late\n").column("y")[1] == 2


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than 256 MB"):
        read_csv(tmp_path / "huge.csv")


@pytest.mark.parametrize("text", ["y\n-\n1\n2\n", "u,y\n-,-\n1,2\n", "u,y\nkg,-\n1,2\n"])
def test_without_times_a_first_row_of_dashes_is_not_guessed_at(text):
    with pytest.raises(ValueError, match=r"line 2 .* units or a missing measurement"):
        read_csv(io.StringIO(text), time=None)


@pytest.mark.parametrize("text", ["y\nNA\n1\n", "experiment,y\na,-\na,1\n", "u,y\n3,-\n4,1\n"])
def test_without_times_the_first_measurement_may_be_missing(text):
    assert_array_equal(read_csv(io.StringIO(text), time=None).column("y"), [NAN, 1])


@pytest.fixture
def only_in_bulk(monkeypatch):
    monkeypatch.delattr("torchsysid.data.files._Reader.row_by_row")


@pytest.mark.parametrize(("form", "decades"), [("%.9g", 5), ("%.6g", 200), ("%.17g", 5), ("%.25e", 300)])
@pytest.mark.parametrize(("delimiter", "mark"), [",.", ";,", " ."])
def test_a_large_file_is_read_in_bulk_to_the_last_bit(only_in_bulk, form, decades, delimiter, mark):
    cells = [form % value for value in 10 ** np.random.default_rng(0).uniform(-decades, decades, 4000)]
    text = "t;y\r\n" + "".join(f"{t};{cell}\r\n" for t, cell in enumerate(cells))
    data = read_csv(io.StringIO(text.replace(".", mark).replace(";", delimiter)))
    assert_array_equal(data.column("y"), [float(cell) for cell in cells])
    assert data.locate("y", 5) == "column 'y', line 7 of the file"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%MZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"]
)
def test_titles_labels_dates_and_gaps_are_read_in_bulk(read, only_in_bulk, spelling, encoding):
    dates = pd.date_range("2024", periods=2000, freq="3h")
    rows = [f'"Süd, {k // 1000}",{date:{spelling}},{k if k % 7 else "NA"},\n' for k, date in enumerate(dates)]
    text = "".join(["Plant 3\n\nexperiment,t,y\n,,°C\n", *rows[:1000], "\n", *rows[1000:], ",,\n"])
    data = read(text.encode(encoding))
    assert data.experiments == ["Süd, 0", "Süd, 1"]
    assert_array_equal(data.times, np.arange(2000) / 8)
    assert_array_equal(data.column("y"), np.where(np.arange(2000) % 7, np.arange(2000), NAN))
    assert data.locate("y", -1) == "column 'y', line 2005 of run.csv"


def test_a_long_column_of_dates_with_two_readings_is_not_guessed_at(read):
    dates = pd.date_range("2024", periods=3000, freq="min")
    with pytest.raises(ValueError, match=r"line 1442 .* '02/01/2024 00:00' is ambiguous"):
        read("t,y\n" + "".join(f"{date:%d/%m/%Y %H:%M},1\n" for date in dates))


def test_reading_in_bulk_and_row_by_row_agree(monkeypatch):
    def outcome(text, time):
        try:
            data = read_csv(io.StringIO(text), time=time)
            y = data.column("y")
            return data.experiments, data.times.tolist(), data.locate("y", -1), str(y.tolist()), data.columns
        except ValueError as error:
            return str(error)

    rng = np.random.default_rng(0)
    odd = [
        "",
        "NA",
        "-",
        "01",
        "1e",
        "1,2",
        "1,234",
        "1.234",
        "1.10",
        "\n",
        "1e999",
        "# a",
        "Total",
        "True",
        " 1 ",
    ]
    odd += [
        '"1"',
        ' "a"',
        "1;",
        "1,",
        "1\t",
        '"a\nb"',
        "a",
        "1_0",
        "2024-02-30",
        "1 234",
        "\n\n",
        "nan",
        "0x1",
    ]
    kinds = [
        ["1", "2"],
        ["1.1", "-3e2", "1.234"],
        ["1,5", "2"],
        ["a", "b"],
        ["2024-01-02", "2024-03-04 10:00"],
    ]
    cases = []
    for _ in range(1500):
        names = rng.permutation(["y", "t", "experiment", "note"][: rng.integers(1, 5)])
        columns = [rng.choice(kinds[rng.integers(3 if name == "y" else 5)], 24) for name in names]
        rows = np.array([names, *zip(*columns, strict=True)], dtype=object)
        for _ in range(rng.integers(3)):
            rows[rng.choice([1, 22, 24]), rng.integers(len(names))] = rng.choice(odd)
        mark = rng.choice(list(",;\t "))
        cases.append(("".join(mark.join(row) + "\n" for row in rows), "t" if "t" in names else None))
    by_row = [outcome(*case) for case in cases]
    monkeypatch.setattr("torchsysid.data.files.BULK_BYTES", 0)
    assert [case for case, known in zip(cases, by_row, strict=True) if outcome(*case) != known] == []


@pytest.mark.parametrize("rows", [50, 5000])
def test_totals_under_an_unnamed_index_are_refused_at_any_size(rows):
    table = pd.DataFrame({"t": np.arange(rows) / 2, "y": np.arange(rows) + 0.25})
    table.loc["Total"] = table.sum()
    with pytest.raises(ValueError, match="Total"):
        read_csv(io.BytesIO(table.to_csv().encode()))


@pytest.mark.parametrize("end", ["\r", "\r\n", "\n"])
@pytest.mark.parametrize("head", [["Run 3", "", "t,y"], ["t,y", ""]])
def test_blank_lines_above_a_large_table_lose_no_row(head, end):
    text = end.join([*head, *(f"{i},{i}.5" for i in range(5000))])
    assert read_csv(io.BytesIO(text.encode())).times.tolist() == list(range(5000))
