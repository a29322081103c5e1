"""Text as people and programs save it: the right numbers, or an error with the file and line."""

import csv
import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicoll.io import feed
from mpicoll.io._feeder import batches as feeding
from mpicoll.io._feeder import text as text_reader

TABLE = [[1.5, -2, 30], [4, 0.25, 6e3]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "x.txt"

    def read(content, dims=3, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        batches = feed({"x": path}, {"x": dims}, 5, **options)
        return [sample for batch in batches for sample in batch["x"].tolist()]

    return read


@pytest.mark.parametrize(
    "content",
    [
        "1.5 -2 30\n4 .25 6e3\n",
        "1.5\n-2 30 4\n\n\n0.25\n6000",
        "1.5,-2,30\r\n4,0.25,6000\r\n",
        "1.5, -2,\r30, 4,\r0.25, 6000\r",
        "1.5;-2;30;\n;;;\n4;0.25;6000;\n\x1a",
        "1.5\t-2\t30\n\t\t\n4\t0.25\t6000\n",
        "\t1.5\t\t-2\t30\n\t4\t0.25\t\t6000\n",
        "\ufeff1.5 -2 30 # first\n  # 7 8 9\n4 0.25 6000#\n",
        '"1.5","-2","30"\n"4"," 0.25 ","6000"\n',
        " 1.5D+00 -2.0d0 +0.3Q2\n 4. 2.5E-001 6.D3\n",
        "1.5 \u22122 30\u00a0\n4 0.25 6000\n",
        "1,5;-2;30\n4;0,25;6,0E+03\n",
        '"x";"y";"z"\n"1,5";"-2";"30"\n"4";"0,25";"6000"\n',
        '"1,5",-2,30\n4,"0,25",6000\n',
        "x\ty\tz\n1,5\t-2\t30\n4\t0,25\t6000\n",
    ],
)
def test_spellings(read, content):
    assert read(content) == TABLE


@pytest.mark.filterwarnings("ignore:.*skipped as part of the header")
@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(
    "header",
    [
        "x|y|z",
        '"x 1"|"x 2"|"y, in m"',
        "x1|2theta|T(°C)",
        "Results",
        "Run 42",
        "2024 annual results",
        "Sales report 2024\n\nx|y|z\nm|-|kg\n--------",
        "Run 12 34\nx|y|z",
        "Temperature at 300 K",
        "2024-01-05 12:30",
        "Export (05.01.2024)",
        "grid: 3 4 5\nnx = 3",
        "% 1 2 3",
        "sep=|",
        "Report||\n||\nx|y|z",
        "From A, B, C, D\nx|y|z",
        "#DATA\n#NX 3\n#X|Y|Z",
        "x|y|z\n# one|2|3\n#1|2|3\n#x|y|z\n#TODO check this\n######\n\n||",
    ],
)
def test_headers(read, header, separator):
    assert read(f"{header}\n1.5|-2|30\n4|0.25|6000\n".replace("|", separator)) == TABLE


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings(read, encoding):
    assert read("Größe\tµ\t€\r\n1.5\t-2\t30\r\n4\t.25\t6e3\r\n".encode(encoding)) == TABLE


@pytest.mark.parametrize(
    ("content", "dims", "options", "wanted"),
    [
        ("1,2\n3,4\n", 2, {}, [[1, 2], [3, 4]]),
        ("100,200,300\n", 3, {}, [[100, 200, 300]]),
        ("1,2\n3,4.5\n", (), {}, [1, 2, 3, 4.5]),
        ("1,\n2,\n", 2, {}, [[1, 2]]),
        ("a,b\n1,2\n3,4\n", 4, {}, [[1, 2, 3, 4]]),
        ("a,b,\n1,2,\n3,4,\n", 4, {}, [[1, 2, 3, 4]]),
        ("1,2\n3,4\n", (), {"dtype": int}, [1, 2, 3, 4]),
        ("1,2 3,4\n", (), {"decimal": "."}, [1, 2, 3, 4]),
        ("1,2 3,4\n", (), {"decimal": ","}, [1.2, 3.4]),
        ("1,234;2,345\n", (), {"decimal": {"x": ","}}, [1.234, 2.345]),
        ("1.0+100 -2.5-101 1e-999", (), {}, [1e100, -2.5e-101, 0]),
        ("4.9e-324 2.2250738585072011D-308", (), {}, [5e-324, 2.2250738585072011e-308]),
        ("Inf -infinity +inf", (), {}, [math.inf, -math.inf, math.inf]),
        ("65519 1", (), {"dtype": "f2"}, [65504, 1]),
        ("1.20e+01 -0 3.", (), {"dtype": "u1"}, [12, 0, 3]),
        ("9007199254740993 -9223372036854775808", (), {"dtype": "i8"}, [2**53 + 1, -(2**63)]),
        ("1.8446744073709551615e19", (), {"dtype": ">u8"}, [2**64 - 1]),
        ("0 1", (), {"dtype": bool}, [False, True]),
        ("1e-310 -1,5e-320 1d0 25D-1", (), {"decimal": ","}, [1e-310, -1.5e-320, 1, 2.5]),
        ("1e-310 5e-324 2e-324", (), {}, [1e-310, 5e-324, 0]),
        ("x y\n1 2; # a\n3 4#b\n", 2, {}, [[1, 2], [3, 4]]),
        ("x;\n1;\n2;\n", (), {}, [1, 2]),
        ("x\t\ty\n1\t\t2\n3\t\t\t4\n", 2, {}, [[1, 2], [3, 4]]),
        ("\tx\ty\n1\t2\n", 2, {}, [[1, 2]]),
        (",a\n0,1.5\n", 2, {}, [[0, 1.5]]),
        ("Na\n1\n", (), {}, [1]),
        ("Title\n\nvalue\n1\n", (), {}, [1]),
        ("2\r\n0,1\r\n5,6.5\r\n", 2, {"skip_lines": 2}, [[5, 6.5]]),
        ("x y", 2, {"skip_lines": 1}, []),
        ("1 234\n12 500\n", 2, {}, [[1, 234], [12, 500]]),
        ("1 234\n12 50\n", (), {}, [1, 234, 12, 50]),
        ("n\n1 234\n", (), {"decimal": "."}, [1, 234]),
        ('1.5,"1,013.2"\n', (), {}, [1.5, 1013.2]),
        ('a,b\n"-1,013.2","12,500"\n', 2, {}, [[-1013.2, 12500]]),
        ("a\tb\n1,234,567.5\t2\n", 2, {}, [[1234567.5, 2]]),
        ("a;b\n1.013,2;12.500\n", 2, {}, [[1013.2, 12500]]),
        ('n\n"1,200"\n', (), {"decimal": ".", "dtype": int}, [1200]),
        ('"rain\n(mm)",wind\n1.5,2\n', 2, {}, [[1.5, 2]]),
        ("0,1,2\n3,4.5,5\n", 3, {}, [[0, 1, 2], [3, 4.5, 5]]),
        ("x\r\r\n1\r\r\n2\r\r\n", (), {"missing": 9}, [1, 2]),
        ("x\n1\n\n \n2\n\n\n", (), {"missing": 9}, [1, 9, 9, 2]),
        ("\n1\r\n\r\n2\r\n", (), {"missing": 9}, [1, 9, 2]),
        ("x\n\n1\n", (), {"missing": 9, "columns": "x"}, [9, 1]),
        ("", 2, {}, []),
        ("# nothing yet\n\n", 2, {}, []),
    ],
)
def test_values(read, content, dims, options, wanted):
    assert read(content, dims, **options) == wanted


LABELLED = 'when|name|x|y\n1974Q1|"Al, ""A"";#1"|1.5|2\n2024-01-05|Apt#3|NA|4\n'


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("top", ["", "x and y by date\n\n", "# made by x\n"])
@pytest.mark.parametrize("columns", [["y", "x"], [3, 2], [-1, "x"], np.array([3, 2])], ids=str)
def test_columns_are_chosen_past_dates_and_labels(read, separator, top, columns):
    content = top + LABELLED.replace("|", separator)
    assert read(content, 2, columns=columns, missing=-1) == [[2, 1.5], [4, -1]]


@pytest.mark.parametrize(
    ("content", "dims", "options", "wanted"),
    [
        ("period,x\n1974Q1,2.5\n", (), {"columns": ["x"]}, [2.5]),
        ('"","a","b"\n"1",1.5,2.5\n', 2, {"columns": range(1, 3)}, [[1.5, 2.5]]),
        ("# t x\n0 1\n2 3\n", (), {"columns": "x"}, [1, 3]),
        ("Item #,x\n0,1\n", (), {"columns": {"x": "x"}}, [1]),
        (",0,1\n0,5,6\n", (), {"columns": "1"}, [6]),
        ("air temperature\n1,5\n", (), {"columns": "air temperature", "decimal": ","}, [1.5]),
        ("d;x\n1.2.2024;1,5\n", (), {"columns": "x"}, [1.5]),
        ("n\tx\na; b, c\t1\n", (), {"columns": "x"}, [1]),
        ("n,c,x\nApt #3,#f00,1 # one\n", (), {"columns": 2}, [1]),
        ("Al,1\nBo,2\n", (), {"columns": 1}, [1, 2]),
        ("1,2,3\n4,5,6\n", 4, {"columns": [2, 0]}, [[3, 1, 6, 4]]),
        ("a,b\n", (), {"columns": "b"}, []),
        ("day,Rain\n1,2.5\n", (), {"columns": ["rain"]}, [2.5]),
        ("RAIN\n2.5\n", (), {"columns": ["rain"]}, [2.5]),
        ("Rain,rain\n1,2\n", (), {"columns": ["rain"]}, [2]),
        ("day,rain\n# Rain\n1,2\n", (), {"columns": ["rain"]}, [2]),
        ("de\u0301bit,x\n1,2\n", (), {"columns": ["d\u00e9bit"]}, [1]),
        ("n,x\nTotal,1\nMen,2\n", (), {"columns": "x"}, [1, 2]),
        ("n,x\nAl,-\nBo,2\n", (), {"columns": "x", "missing": 9}, [9, 2]),
        ("a,b\n1,2\nNA,4\n", 2, {"missing": 9}, [[1, 2], [9, 4]]),
        ("value\n<NA>\n2.5\n", (), {"missing": 9}, [9, 2.5]),
        ('a;b\n#N/A;\n"";n.a.\n;\n?;NULL\n', 2, {"missing": 9}, [[9, 9]] * 4),
        (",2,\n4,,6\n", 3, {"missing": 9}, [[9, 2, 9], [4, 9, 6]]),
        ("a\tb\n\t2\n3\t\n", 2, {"missing": 9}, [[9, 2], [3, 9]]),
        ("NA 2\n3\n-\n", 2, {"missing": 9}, [[9, 2], [3, 9]]),
        ("nan\nNA\n1\n", (), {"missing": -(2**62) - 1, "dtype": int}, [-(2**62) - 1] * 2 + [1]),
    ],
)
def test_columns_and_missing(read, content, dims, options, wanted):
    assert read(content, dims, **options) == wanted


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"columns": ["a", "z"]}, ValueError, "no column named 'z'.* 'a', 'b', 'b'"),
        ({"columns": "A"}, ValueError, "no column named 'A'"),
        ({"columns": "b"}, ValueError, "several columns named 'b'"),
        ({"columns": 3}, ValueError, "no column 3. Its columns are 0 to 2"),
        ({"columns": ["a", 0]}, ValueError, "a column twice"),
        ({"columns": [0, 1]}, ValueError, "would mix the rows"),
        ({"columns": []}, ValueError, "columns is empty"),
        ({"columns": {0, 1}}, TypeError, "a list of names or numbers"),
        ({"missing": "NA"}, TypeError, "such as np.nan"),
        ({"missing": np.nan, "dtype": int}, ValueError, "does not fit int64"),
        ({"missing": 1e9, "dtype": "f2"}, ValueError, "does not fit float16"),
    ],
)
def test_bad_columns_or_missing(read, options, error, words):
    with pytest.raises(error, match=words):
        read("a,b,b\n1,2,3\n", **options)


@pytest.mark.parametrize("names", ["", "a,b\n"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_row_of_empty_cells_never_shifts_one_file_against_another(tmp_path, names, place):
    rows = ["1.5,2\n", "3,4\n"]
    (tmp_path / "x").write_text("".join([names, *rows[:place], ",\n", *rows[place:]]))
    (tmp_path / "y").write_text("".join([names, *rows, ",\n"]))
    arguments = {name: tmp_path / name for name in "xy"}, {"x": 2, "y": 2}, 5
    with pytest.raises(ValueError, match=f"x, line {1 + place + bool(names)}: .*only empty cells"):
        list(feed(*arguments))
    [batch] = feed(*arguments, missing=np.nan)
    assert [np.isnan(batch[name]).all(1).argmax() for name in "xy"] == [place, 2]


@pytest.mark.parametrize(
    "content", ["x y\nm kg\n1 2\n", "x y\n-----\n1 2\n", "Air heat\nhigh\n1\n2"]
)
def test_what_is_skipped_below_the_names_gives_a_warning(read, content):
    with pytest.warns(UserWarning, match="line 2: .* skipped.*skip_lines=2"):
        assert read(content, 2) == [[1, 2]]


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(
    ("top", "options"),
    [
        ("a|b|c\n-|-|-\n0", {"columns": ["b", "c"]}),
        ("a|b|c\n-|-|-\nAl", {"columns": [1, 2], "missing": 9}),
        ("a|b|c\n-|-|mm\nAl", {"columns": ["b", "c"]}),
        ("a|b|c\n-|-|mm\nAl", {"columns": [1, 2]}),
        ("a|b|c\nname|mm|m/s\n-------\nAl", {"columns": ["b", "c"]}),
        ("b|c\n-|-\n", {}),
        ("b|c\n-|mm\n", {"missing": 9}),
    ],
)
def test_units_may_be_dashes(read, top, options, separator):
    content = f"{top}|1.5|2\n".replace("\n|", "\n").replace("|", separator)
    with pytest.warns(UserWarning, match="line 2: .* skipped"):
        assert read(content, 2, **options) == [[1.5, 2]]


@pytest.mark.parametrize("separator", " \t,;")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("columns", [["x", "y"], [1, 3]], ids=str)
def test_line_breaks_in_quoted_cells(read, monkeypatch, separator, end, columns):
    monkeypatch.setattr(text_reader, "_BLOCK_BYTES", 997)
    notes = ["a", "a\nb", 'say "a"\r\n"b"', "a\n\n# b\n", "a\n7|8|9|10\nb".replace("|", separator)]
    rows = [[notes[n % 5], n, notes[n // 5 % 5], n / 4] for n in range(1, 400)]
    content = io.StringIO()
    writer = csv.writer(
        content, delimiter=separator, lineterminator=end, quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writerows([["first\nnote", "x", "note", "y"], *rows])
    assert read(content.getvalue(), 2, columns=columns) == [row[1::2] for row in rows]


def test_labels_need_no_units(read):
    with pytest.warns(UserWarning, match="line 2: .* skipped"):
        assert read("day,x,y\n,-,-\n2024-01-05,1,2\n", 2, columns=["x", "y"], missing=9) == [[1, 2]]


def test_a_blank_line_never_shifts_one_column_against_another(tmp_path):
    (tmp_path / "x").write_text("1\n\n3\n4\n")
    (tmp_path / "y").write_text("1\n2\n\n4\n\n")
    arguments = {name: tmp_path / name for name in "xy"}, {"x": (), "y": ()}, 5
    with pytest.raises(ValueError, match="x, line 2: it is blank"):
        list(feed(*arguments))
    [batch] = feed(*arguments, missing=0)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([1, 0, 3, 4], [1, 2, 0, 4])


def test_a_row_of_a_table_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(text_reader, "_LONGEST_ROW", 1 << 20)
    with pytest.raises(ValueError, match=r"line 3: .* at most 1 MiB"):
        read("n,x\na,1\n" + "b" * 3_000_000 + ",2\n", (), columns="x")


def test_nan_on_the_first_line_is_data(read):
    assert np.isnan(read("nan NaN -nan\n")).tolist() == [[True] * 3]


@pytest.mark.parametrize(
    ("content", "dims", "options", "line", "words"),
    [
        ("1 2 3\n4 5\n\n", 3, {"drop_last": True}, 2, "ends with 2 of the 3 numbers"),
        ("1,5\n2,5\n", 1, {}, 1, "'1,5' could be one number"),
        ("1,5 2,5\n", 2, {}, 1, "could be one number"),
        ("1,5\t2,5\n", 2, {}, 1, "could be one number"),
        ("1,05\n2,50\n", 2, {}, 1, "could be one number"),
        ("depth, m\n1,5\n2,5\n", (), {}, 2, "could be one number"),
        ("7\n1,234.5\n", (), {}, 2, "could be one number"),
        ("1,234\n", (), {"dtype": int}, 1, "could be one number"),
        ("1,234;2,345\n", 2, {}, 1, "could be one number"),
        ("1.234,5 2\n", (), {}, 1, "could be one number"),
        ('1.5,"1,234"\n', (), {}, 1, "if commas separate thousands"),
        ('a\n"1,234.5"\n"12,34.5"\n', (), {}, 3, "is not a number"),
        ("a;b\n1,5;12.500\n", 2, {"decimal": ","}, 2, "has a point"),
        ("a;b\n1,5;2\n1\u00a0234,5;3\n", 2, {}, 3, "spaces separate thousands"),
        ("x\n100,200.5\n", (), {"columns": "x"}, 2, "is not a number"),
        ("n\n1 234\n12 500\n", (), {}, 2, "a space between digits"),
        ("n\n1 234\n12 500\n", (), {"columns": 0}, 2, "a space between digits"),
        ("head count\n1 234\n12 500\n", (), {"dtype": int}, 2, "a space between digits"),
        ("7\n-1 234.5\n1 000 000\n", 2, {}, 2, "a space between digits"),
        ("1,5\n1 234,5\n", (), {"decimal": ","}, 2, "a space between digits"),
        ("7\n" * 300 + "1 234\n", (), {}, 301, "a space between digits"),
        ("0,1,2\n0.5,1.0,2.5\n", 3, {}, 1, "as pandas does.*skip_lines=1"),
        ("x\n1\n\n2\n", (), {}, 3, "it is blank"),
        ("x\n\n1\n2\n", (), {"columns": "x"}, 2, "it is blank"),
        ("x\n\n1\n2\n", (), {"missing": 0}, 2, "a title, or be an empty cell"),
        ("1\n\n2\n\n3\n\n4\n", (), {"missing": 0}, 2, "follows every sample"),
        ("x\n1\n2\n\n3\n4\n\n5\n6\n", 2, {"missing": 0}, 4, "follows every sample"),
        ("n\n1 234\n12 500\n", (), {"columns": -1}, 2, "a space between digits"),
        ("x\n-\n1\n", (), {}, 2, "'-' is not a number"),
        ("a,b\n-,-\n-,-\n1,2\n", 2, {}, 2, "'-' is not a number"),
        ("a,b\n-,-\n1,2\n", 2, {"missing": 0}, 2, "units, or a row of missing values"),
        ("n,x\nAl,-\nBo,2\n", (), {"columns": "x"}, 2, "'-' is not a number"),
        ("n,x\nAl,1\nBo,2\nTotal,3\n,\n", (), {"columns": "x"}, 4, "seems to hold totals"),
        ("1,5;1 234,5\n", (), {"decimal": ","}, 1, "a space between digits"),
        ("1,5\n2.5\n", (), {"decimal": ","}, 2, "'2.5' has a point"),
        ("1,2,3\n4,,6\n", 3, {}, 2, "a cell is empty"),
        ("1,2,3\n,5,6\n", 3, {}, 2, "a cell is empty"),
        ("1,2,3\n4,5,\n7,8,9\n", 3, {}, 2, "a cell is empty"),
        ("1;2;\n4;5;6\n", 3, {}, 1, "a cell is empty"),
        ("a;b;c\n1;2;\n4;5;\n", 2, {}, 2, "a cell is empty"),
        ("1.5,2,\n4,5,\n7,8,\n", 3, {}, 1, "a cell is empty"),
        ("1\t\t3\n4\t5\t6\n", 3, {}, 1, "a cell is empty"),
        ("1\t\t3\n4\t\t6\n7\t\t9\n", 3, {}, 1, "a cell is empty"),
        ("1\t2\n" * 300 + "\t3\n", 2, {}, 301, "a cell is empty"),
        ('x\n""\n1\n', (), {}, 2, "a cell is empty"),
        ("1 2 x\n4 5 6\n", 3, {}, 1, "'x' is not a number.*skip_lines=1"),
        ("1.O\n2.0\n", (), {}, 1, "'1.O' is not a number"),
        ("17.09.167,38.72\n1,2,3\n", 3, {}, 1, "'17.09.167' is not a number"),
        (b"\xff45.17\n2\n", (), {}, 1, "is not a number"),
        ("O0.22\n2\n", (), {}, 1, "is not a number"),
        ("NA,NA,3\n4,5,6\n", 3, {}, 1, "'NA' is not a number.*nan"),
        ("x\nNA\n4\n", (), {}, 2, "'NA' is not a number"),
        ("******\n4\n", (), {}, 1, "is not a number"),
        ("time,400,500\n1,2,3\n", 3, {}, 1, "'time' is not a number"),
        ("a,b,3.5\n1,2,3\n", 3, {}, 1, "'a' is not a number"),
        ("1 x\n2 3 4 5 6 7\n", (), {}, 1, "'x' is not a number"),
        ("x,y\n2024-01-05,1\n2024-01-06,2\n", 2, {}, 2, "No line holds numbers alone"),
        ("hello\n", (), {}, 1, "No line holds numbers alone"),
        (",a,b\n0,1.5,2\n1,3.5,4\n", 2, {}, 1, "looks like an index"),
        ("2\nx y\n1 2\n", 2, {}, 2, "'x' is not a number.*skip_lines=2"),
        ("1 2\r\n3 4\r\nTotal 6\r\n", 2, {}, 3, "'Total' is not a number"),
        ("#N/A,2\n3,4\n", 2, {}, 1, "'#N/A' is not a number"),
        ("1 1.#INF\n", 2, {}, 1, "'1.#INF' is not a number"),
        ('"","a","b"\n"1",1.5,2.5\n"2",3.5,4.5\n', 2, {}, 1, r"no name.*columns=range\(1, 3\)"),
        ("\ta\tb\n0\t1.5\t2\n1\t3.5\t4\n", 2, {}, 1, "no name"),
        ('"a" "b"\n"1" 1.5 2.5\n"2" 3.5 4.5\n', 2, {}, 2, "3 cells, but line 1 names 2"),
        ("a,b,c\n1,2,3\n4,5\n6,7\n8,9\n", 3, {}, 3, "2 cells, but line 1 names 3"),
        ("a b c\n1 2\n3 4 5\n6\n", 3, {}, 2, "2 cells"),
        ("a\tb\tc\n1\t2\t3\n4\t5\n6\n", 3, {}, 3, "2 cells"),
        ("a;b\n1;2\n3;4;5;6\n", 2, {}, 3, "4 cells"),
        ("a,b,c\n1,2,3\n4,5,6\n", 2, {}, 1, "names 3 columns.*columns="),
        ("a;b\n1,5;2,5\n#¡NUM!;7,5\n8,5;9,5\n", 2, {}, 3, "'#¡NUM!' is not a number"),
        ("a;b\n#ДЕЛ/0!;7\n8;9\n", 2, {}, 2, "is not a number"),
        ("1;2\n#YOK;7\n", 2, {}, 2, "'#YOK' is not a number"),
        ("1\n#ÉRTÉK!\n", (), {}, 2, "is not a number"),
        ("a,b\n1,2\n#Error,7\n", 2, {}, 3, "could begin a row or a comment"),
        ("a,b\n1,2\n#####,7\n", 2, {}, 3, "could begin a row or a comment"),
        ("a\n1\n#YOK\n", (), {}, 3, "could begin a row or a comment"),
        ("a,b\n1,#Error\n", 2, {}, 2, "'#Error' is not a number"),
        ("a,b\n1,1.#IND\n", 2, {}, 2, "'1.#IND' is not a number"),
        ("value\n<NA>\n2.5\n", (), {}, 2, "'<NA>' is not a number. Pass missing=.*place.$"),
        ("value\nfehlt\n2.5\n", (), {}, 2, "'fehlt' is not a number.*skip_lines=2"),
        ("a,b\nleer,leer\n1,2\n", 2, {}, 2, "'leer' is not a number"),
        ("a;b\nErr:502;2\n1;2\n", 2, {}, 2, "'Err:502' is not a number"),
        ("a,b\noops\n1,2\n", 2, {}, 2, "'oops' is not a number"),
        ("period,x\n1974Q1,2.5\n", 2, {}, 2, "'1974Q1' is not a number.*columns="),
        ("1\n12d4\n", (), {}, 2, "'12d4' is not a number"),
        ("a,b\n1,2\nNA,4\n", 2, {}, 3, "'NA' is not a number. Pass missing=.*place.$"),
        ("a,b\n1,2\n3,TRUE\n", 2, {"missing": 0}, 3, "'TRUE' is not a number"),
        ("1,2,3\n4,,6\n7\n", (), {"missing": 0}, 2, "a cell is empty"),
        ("a,b\n1,2\n3\n", 2, {"missing": 0}, 3, "1 cell, but"),
        ("n,x\nAl,oops\nBo,2\n", (), {"columns": "x"}, 2, "'oops' is not a number"),
        ("n,x\nAl,oops\nBo,2\n", (), {"columns": 1}, 2, "'oops' is not a number"),
        ("d,x,y\n2024-01-05,1,?!\n2024-01-06,1,2\n", (), {"columns": 2}, 2, r"'\?!' is not a"),
        ("Al,\nBo,2\n", (), {"columns": 1}, 1, "a title, or a row"),
        ("n,x,y\nAl,1,2\nBo, Jr,3,4\n", (), {"columns": "x"}, 3, "'Jr' is not a number"),
        ("x,n\n1,Al\n2,Bo, Jr\n", (), {"columns": "x"}, 3, "3 cells"),
        ('n,x\nAl,1\n"Bo,2\nCy,3\n', (), {"columns": "x"}, 3, "quote that is not closed"),
        ('n,x\nAl,1\n"Bo,2\n"Cy",3\n', (), {"columns": "x"}, 3, "quote that is not closed"),
        ('n,x\nAl,1\n",2\n",3\n', (), {"columns": "x"}, 3, "quote that is not closed"),
        ('"Run\n1 2\nof 3"\n4 5\n', 2, {}, 1, "quote that is not closed"),
        ('n,x\n"A\r\nl\n\r",1\nBo,oops\n', (), {"columns": "x"}, 6, "'oops' is not a"),
        ('n,x\nAl,1\nBo,"2\n3"\n', (), {"columns": "x"}, 3, "is not a number"),
        ("n,x\nAl,1\n#12,2\n", (), {"columns": "x"}, 3, "could begin a row or a comment"),
        ("1\n1.0-2.0\n", (), {}, 2, "is not a number"),
        ("1\n0x10\n", (), {}, 2, "is not a number"),
        ("1\n2\0\0\n", (), {}, 2, "is not a number"),
        ("1\n" + "1" * 5000, (), {}, 2, r"'1+\.\.\.' is not a number"),
        ("1\n1e999\n", (), {}, 2, "outside the range of float64"),
        ("1\n65520\n", (), {"dtype": "f2"}, 2, "outside the range of float16"),
        ("1\n-1\n", (), {"dtype": "u8"}, 2, "outside the range of uint64"),
        ("1\n9223372036854775808\n", (), {"dtype": "i8"}, 2, "outside the range of int64"),
        ("a\nb\n1\n1.5\n", (), {"dtype": int, "skip_lines": 1}, 4, "not a whole number"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_name_the_file_and_line(read, content, dims, options, line, words):
    with pytest.raises(ValueError, match=f"feed: .*x.txt, line {line}: .*{words}"):
        read(content, dims, **options)


@given(
    st.lists(
        st.tuples(
            st.floats(allow_nan=False),
            st.sampled_from([repr, "{:+.17e}".format, lambda x: f"{x:.20E}".replace("E", "D")]),
            st.sampled_from([" ", "  ", ", ", "\n", "\r\n", "\r", " # 1, 2\n", "\n\n"]),
        )
    )
)
def test_any_float_reads_back_with_the_same_bits(read, items):
    content = "".join(spell(value) + separator for value, spell, separator in items)
    content = content.removesuffix(", ")  # That could be a missing value.
    assert repr(read(content, ())) == repr([value for value, _, _ in items])


@pytest.mark.parametrize(("point", "separator"), [(".", ","), (",", ";")])
def test_short_decimals_round_correctly(read, point, separator):
    rng = np.random.default_rng(0)
    words = ["0.5", "-0", "-0.0", "7.", "999999999999999", "9007199254740993", "1.5e3"]
    for whole, fraction in rng.integers(0, 11, (20_000, 2)):
        words.append(f"{rng.uniform(-1, 1) * 10.0**whole:.{fraction}f}")
    content = separator.join(words).replace(".", point)
    values = read(content, (), decimal=point)
    assert np.array(values).tobytes() == np.array(list(map(float, words))).tobytes()


@pytest.mark.parametrize("block", range(5000, 5012))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_numbers_comments_and_line_ends_that_straddle_blocks(read, monkeypatch, block, encoding):
    names = ["a;b;c"] * (block % 3 == 0)
    monkeypatch.setattr(text_reader, "_BLOCK_BYTES", block)
    monkeypatch.setattr(text_reader, "_BLOCK_VALUES", 77)
    monkeypatch.setattr(feeding, "_CHUNK_VALUES", 500)
    x = np.arange(6000).reshape(-1, 3) / 8
    lines = ["1 2 3"] * 1500 + ["9" * 12000, *names] + [f"{a};{b};{c} # 1" for a, b, c in x]
    lines.insert(2000, "#" + " 5" * 9000)
    assert read("\r\n".join(lines).encode(encoding), skip_lines=1501) == x.tolist()
    with pytest.raises(ValueError, match=f"line {len(lines) + 1}: 'oops'"):
        read("\r\n".join([*lines, "oops"]).encode(encoding), skip_lines=1501)


def test_the_batches_before_an_error_are_given(tmp_path):
    (tmp_path / "x").write_text("1\n2\n3\n4\n5\noops\n7\n")
    batches = feed({"x": tmp_path / "x"}, {"x": ()}, 2)
    assert [next(batches)["x"].tolist() for _ in range(2)] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="line 6"):
        next(batches)
