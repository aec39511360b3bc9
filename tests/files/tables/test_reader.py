"""Formats, encodings, separators, and what stands above and below a table."""

import csv
import gzip
import io
import sys
import unicodedata
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from deltaprop.files.tables import read_table
from deltaprop.files.tables.options import ReadOptions, TableWarning
from deltaprop.files.tables.reader import TableFile

CLEAN = 'city,size,sold\nZürich,1234.5,2024-01-31\n"Köln, Süd",22,2024-02-03\nBern,,2024-03-14\n'
COLUMNS = {
    "city": ["Zürich", "Köln, Süd", "Bern"],
    "size": [1234.5, 22, None],
    "sold": [datetime(2024, 1, 31), datetime(2024, 2, 3), datetime(2024, 3, 14)],
}
GERMAN = "city;size;sold\r\nZürich;1.234,5;31.01.2024\r\nKöln, Süd;22;03.02.2024\r\nBern;-;14.03.2024\r\n"
VARIANTS = {
    "clean": CLEAN,
    "german": GERMAN.encode("cp1252"),
    "tabs": GERMAN.replace(";", "\t").encode("utf-16"),
    "bars": GERMAN.replace(";", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "end mark of DOS": CLEAN + "\n" * 50 + "\x1a",
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Sales; 2024\n\n" + CLEAN,
    "padded title": "Sales,,\nExported,today,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n\n , ,\n"),
    "spaces": CLEAN.replace("\n", " \n ").replace(",2", " , 2"),
    "last separator": CLEAN.replace("\n", ",\n"),
    "first separator": "," + CLEAN.replace("\n", "\n,"),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_variant_reads_as_the_clean_one(read, content):
    assert read(content) == COLUMNS


@settings(max_examples=40)
@given(
    st.lists(st.text('ab,;\t|"\n éß€’', max_size=6).map(lambda text: f"x{text}x"), min_size=3, max_size=9),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@pytest.mark.filterwarnings("ignore:A quote in row")
def test_any_text_round_trips(read, words, separator, encoding, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("n", "word"), *enumerate(words)])
    assert read(text.getvalue().encode(encoding)) == {"n": list(range(len(words))), "word": words}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.filterwarnings("ignore:The encoding")
def test_accent_far_into_the_file_is_read(read, encoding):
    assert read(("a,b\n" + "some words,1\n" * 12_000 + "café,2\n").encode(encoding))["a"][-1] == "café"


def test_another_encoding_can_be_named(read):
    assert read("город,n\nКиев,1\n".encode("cp1251"), encoding="cp1251") == {"город": ["Киев"], "n": [1]}


def test_index_of_pandas_is_a_column(read):
    assert read(",a,b\nx,p,q\ny,r,s\n") == {"column 1": ["x", "y"], "a": ["p", "r"], "b": ["q", "s"]}


def test_empty_row_of_a_single_column_is_a_missing_value(read):
    assert read("x\n1\n\n3\n\n") == {"x": [1, None, 3]}


def test_last_rows_that_only_resemble_a_footer_are_kept(read):
    assert read("kind,n\nTotal,1\nPart,2\nTotal,3\n")["n"] == [1, 2, 3]
    assert read("kind,n\na,1\nb,\n")["kind"] == ["a", "b"]


def test_expected_name_finds_the_header_under_a_row_of_group_names(write):
    assert TableFile(write("Who,Body\nname,height\nal,1\n"), ReadOptions(), ["Height"]).names == ["name", "height"]


@pytest.mark.parametrize("row_count", [20, 27, 28, 55])
def test_blocks_hold_each_row_once_with_its_number(write, small_blocks, row_count):
    lines = ["Title", "n,m", *(f"{n},1" if n % 9 else "" for n in range(3, row_count + 3)), "Sum,9", *[","] * 30]
    file = TableFile(write("\n".join(lines)), ReadOptions())
    with pytest.warns(TableWarning, match=f"totals left out .* row {row_count + 3}"):
        blocks = [block.columns["n"] for block in file.read_blocks(["n"])]
    expected = [n for n in range(3, row_count + 3) if n % 9]
    assert [number for cells in blocks for number in cells.row_numbers] == expected
    assert [int(text) for cells in blocks for text in cells.text.to_pylist()] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n", "a header but no rows"),
        ("1.5,x\n2.5,y\n", "numbers in row 1, where column names should be"),
        ("a,b,a\n1,2,3\n", "2 columns named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "3 cells in row 4, but 2"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "2 cells in row 3, but 3"),
        ('a,b\n1,"2\n3,4\n', "quote in row 2"),
        ('a,b\n1,"5 in\n2,x\n3,"6 in\n', "quote in row 2"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated"),
        (b"PAR1\x15\x04 and no more", "damaged or unsupported Parquet"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        (b"\x93NUMPY\x01\x00", "is an array"),
        (b"a,b\n\x00\x01\x02\x98", "encoding="),
        pytest.param("," * 100_000 + "a\n", "100,001 columns", id="columns"),
        pytest.param(gzip.compress(b"1" * (1 << 23)) * 400, "line longer than", id="line"),
        pytest.param(gzip.compress(b"1,2\n" * (1 << 21)) * 400, "500 times", id="expansion"),
        pytest.param(gzip.compress(b" ,\n" * (1 << 22), 1) * 400, "consecutive empty rows", id="empty rows"),
    ],
)
def test_bad_file_raises_a_one_line_error(read, content, cause):
    with pytest.raises(ValueError, match=f"^.*data.csv.*{cause}.*$"):
        read(content)


def test_parquet_types_become_those_of_any_table(tmp_path, small_blocks):
    row = {
        "n": 7,
        "f": float("nan"),
        "d": Decimal("1.234"),
        "day": date(2024, 1, 2),
        "at": datetime(2024, 1, 2, 3, 4, 5, 6, UTC),
        "wait": timedelta(minutes=2),
        "ok": True,
        "code": " 007",
    }
    frame = pl.DataFrame([row] * 20).with_columns(pl.col("at").dt.convert_time_zone("Asia/Kolkata"), i=pl.int_range(20))
    frame.write_parquet(path := tmp_path / "a [1]*.parquet")
    changed = {"f": None, "d": 1.234, "day": datetime(2024, 1, 2), "wait": 120}
    assert read_table(path).to_dicts() == [row | changed | {"code": "007", "i": i} for i in range(20)]


def test_nested_parquet_column_must_be_ignored(tmp_path):
    pl.DataFrame({"a": [1], "b": [[1, 2]]}).write_parquet(path := tmp_path / "data")
    with pytest.raises(ValueError, match="Column 'b' .* ignore="):
        read_table(path)
    assert read_table(path, ignore="b").columns == ["a"]


@pytest.fixture
def workbook(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Cover").write_column("A1", ["note", "Our sales"])
        sheet = book.add_worksheet("Sales")
        sheet.write("B1", "Sales")
        for index, (name, cells) in enumerate((COLUMNS | {"a": [1.234, 2.345, 3], "b": ["1,5", "2,5", "3"]}).items()):
            sheet.write_column(2, 1 + index, [name, *cells])
    return path


def test_workbook_gives_its_largest_sheet(workbook):
    assert read_table(workbook).to_dict(as_series=False) == COLUMNS | {"a": [1.234, 2.345, 3], "b": [1.5, 2.5, 3]}


def test_sheet_is_chosen_by_its_name_or_by_its_columns(workbook):
    assert read_table(workbook, sheet="cover").columns == ["note"]
    assert TableFile(workbook, ReadOptions(), ["note"]).names == ["note"]
    with pytest.raises(ValueError, match="no sheet 'Sale'. Nearest: 'Sales'"):
        read_table(workbook, sheet="Sale")


@pytest.mark.parametrize("header", ["2019,2020,2021", "2021-01,2021-02,2021-03"])
def test_row_of_missing_values_is_not_taken_for_the_header(read, header):
    assert read(f"land,{header}\nAT,1,2,3\nBE,NA,NA,NA\nCH,4,5,6\n")["land"] == ["AT", "BE", "CH"]


def test_header_of_years_is_found_above_words(read):
    assert read("land,2019,2020,2021\nAT,low,high,low\nBE,high,low,low\n")["2019"] == ["low", "high"]


@pytest.mark.parametrize("footer", ["Total,1256.5,\n", ",,\nSource: us,,\nAll rights reserved,,\n", "Source: us\n"])
def test_footer_is_left_out_with_a_warning(read, footer):
    with pytest.warns(TableWarning, match="left out of .*row [56]"):
        assert read(CLEAN + footer) == COLUMNS


@pytest.mark.parametrize("label", ["{} Total", "Total {}", "Subtotal", "{} Ergebnis"])
def test_subtotals_are_left_out_with_a_warning(write, small_blocks, label):
    lines, expected = ["city,units,price"], []
    for city in "Ayr", "Bath", "Cork":
        expected += [(city, units, units + 0.5) for units in range(1, 9)]
        lines += [*(",".join(map(str, row)) for row in expected[-8:]), f"{label.format(city)},36,40"]
    path = write("\n".join([*lines, "Grand Total,108,120"]))
    with pytest.warns(TableWarning, match="totals left out .*: 4. The first is row 10"):
        assert read_table(path).rows() == expected
    with pytest.warns(TableWarning, match="totals left out .*: 4"):
        assert sum(map(len, TableFile(path, ReadOptions()).read_blocks(["units"]))) == 24


def test_product_named_total_is_not_a_subtotal(read):
    names = ["Colgate", "Colgate", "Colgate Total", "Total Recall", "Total", "Crest"] * 5
    assert read("name,price\n" + "".join(f"{name},{7 + n}\n" for n, name in enumerate(names)))["name"] == names


@pytest.mark.parametrize("quoted", [{3: '"Deluxe bracket', 9: 'monitor 27"'}, {3: '"Best" seller'}, {11: '"open'}])
def test_literal_quotes_in_tsv_keep_every_row(read, small_blocks, quoted):
    names = [quoted.get(index, "item") for index in range(12)]
    assert read("name\tweight\n" + "".join(f"{name}\t{n}.5\n" for n, name in enumerate(names)))["name"] == names


def test_quote_that_joins_csv_rows_warns(read):
    with pytest.warns(TableWarning, match="quote in row 2 .* joins 3 lines"):
        read('n,name\n1,"Deluxe\n2,item\n3,27"\n')


@pytest.mark.filterwarnings("ignore:The encoding")
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "Łódź Kraków Gdańsk Wrocław"),
        ("cp1250", "Plzeň Přerov Děčín"),
        ("cp1251", "Киев Москва"),
        ("cp1250", "Čakovec Šibenik Đakovo"),
        ("cp1254", "İstanbul Ankara Diyarbakır Muğla"),
        ("cp1252", "£a £b"),
        ("cp1252", "m² m³"),
        ("cp1252", "España Málaga"),
        ("cp1252", "Peña Muñoz Ibáñez"),
        ("cp932", "東京 大阪 名古屋"),
        ("cp1252", "Besançon Orléans Sète"),
        ("cp1252", "Tromsø Århus"),
    ],
)
def test_windows_code_page_is_detected(read, encoding, words):
    content = "town;n\n" + "".join(f"{word};{n}\n" for n, word in enumerate(words.split() * 20))
    assert read(content.encode(encoding))["town"] == words.split() * 20


@pytest.mark.parametrize(("encoding", "words"), [("cp1252", "£a £b"), ("cp1253", "Αθήνα")])
def test_uncertain_encoding_warns(read, encoding, words):
    content = "town;n\n" + "".join(f"{word};{n}\n" for n, word in enumerate(words.split() * 20))
    with pytest.warns(TableWarning, match="encoding of .* is uncertain"):
        read(content.encode(encoding))
    assert read(content.encode(encoding), encoding=encoding)["town"] == words.split() * 20


@pytest.mark.filterwarnings("ignore:The encoding")
def test_only_a_streamed_file_has_a_detection_limit(write, small_blocks, monkeypatch):
    monkeypatch.setattr("deltaprop.files.tables.reader.MAX_STREAMING_DETECTION_BYTES", 100)
    path = write("a,b\n" + "some words,1\n" * 500 + "café,2\n", "cp1252")
    assert read_table(path)["a"][-1] == "café"
    with pytest.raises(ValueError, match="pass --encoding"):
        list(TableFile(path, ReadOptions()).read_blocks(["a"]))


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["1", "2.5", "1,5", "007", "NA", "x", "2024-01-31", "", '"', " "]), min_size=3, max_size=24
    )
)
@pytest.mark.filterwarnings("ignore::deltaprop.TableWarning")
def test_arrow_and_the_csv_module_read_the_same_table(write, cells):
    path = write("a;b;c\n" + "".join(";".join(row) + "\n" for row in zip(*[iter(cells)] * 3, strict=False)))

    def read_or_fail():
        try:
            return read_table(path).rows()
        except ValueError as error:
            return str(error)

    expected = read_or_fail()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deltaprop.files.tables.delimited.DelimitedTable._parse_regular_lines", lambda *_: None)
        assert read_or_fail() == expected


def test_damaged_parquet_page_is_an_error(tmp_path):
    pq.write_table(pa.table({"a": range(900)}), path := tmp_path / "data", row_group_size=300, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(2).column(0).data_page_offset + 90] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        list(TableFile(path, ReadOptions()).read_blocks(["a"]))


def test_parquet_logical_types_keep_their_values(tmp_path):
    dates, identifier = [datetime(9999, 12, 31), datetime(1500, 1, 1)], uuid.UUID(int=1 << 127)
    table = {
        "end": pa.array(dates, pa.timestamp("us")),
        "wait": pa.array([5, 250], pa.duration("ns")),
        "id": pa.array([identifier.bytes] * 2, pa.uuid()),
        "region": ["NA", None],
    }
    pq.write_table(pa.table(table), tmp_path / "data", use_deprecated_int96_timestamps=True)
    assert read_table(tmp_path / "data").rows() == [
        (dates[0], 5e-9, str(identifier), "NA"),
        (dates[1], 250e-9, str(identifier), None),
    ]


def test_pandas_index_is_left_out_and_periods_are_an_error(tmp_path):
    times, months = pd.to_datetime(["2024-01-01T12:00+05:30"] * 3), pd.period_range("2024-01", periods=3, freq="M")
    pd.DataFrame({"time": times, "month": months}, index=[7, 2, 5]).to_parquet(tmp_path / "data")
    with pytest.raises(ValueError, match="Column 'month' .* unsupported type"):
        read_table(tmp_path / "data")
    assert read_table(tmp_path / "data", ignore="month").rows() == [(datetime(2024, 1, 1, 6, 30, tzinfo=UTC),)] * 3


def test_merged_data_cells_are_filled_but_a_merged_title_is_not(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:C1", "Harvest")
        sheet.write_row("A2", ["field", "rain", "crop"])
        sheet.merge_range("A3:A4", "north")
        sheet.write_row("B3", [1, 2])
        sheet.merge_range("B4:C4", 3)
    assert read_table(path).rows() == [("north", 1, 2), ("north", 3, 3)]


def test_serial_dates_use_the_epoch_of_the_workbook(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx", {"date_1904": True}) as book:
        book.add_worksheet().write_column("A1", ["day", 43860])
    assert read_table(path, date="day").item() == datetime(2024, 1, 31)


def test_distant_cell_is_an_error_only_in_the_sheet_that_is_read(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        data, unused = book.add_worksheet("Data"), book.add_worksheet("Unused")
        data.write_column("A1", ["x", 1])
        data.write_blank("XFD5000", None, book.add_format({"bold": True}))
        unused.write("A1", "a")
        unused.write("XFD5000", "b")
    assert read_table(path, numeric="x").rows() == [(1,)]
    with pytest.raises(ValueError, match="extend to XFD5000, but the limit"):
        read_table(path, sheet="Unused")


def test_note_in_the_last_column_is_left_out(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["x", "y"])
        sheet.write_row("A2", [1, 2])
        sheet.write("XFD5", "note")
    with pytest.warns(TableWarning, match="Notes left out .* row 5"):
        assert read_table(path).rows() == [(1, 2)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_table_is_read_in_a_forked_child(write, run_python):
    path = write(CLEAN + CLEAN.partition("\n")[2] * 20_000)
    script = f"""
        import os, signal, warnings, deltaprop as dp
        warnings.simplefilter("ignore")
        dp.read_table(path := {str(path)!r}).sort("size")
        if not os.fork():
            signal.alarm(20)
            os._exit(len(dp.read_table(path)) != 60_003)
        print(os.wait()[1])
    """
    assert run_python(script) == "0\n"
