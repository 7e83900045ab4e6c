"""An xlsx cell in a caption is what the sheet shows."""

import datetime as dt
import zipfile

import openpyxl
import pytest

from tests.support.data import write_images
from tests.support.sources import captions, read, refusal
from vlp.data.sources.formats.number_formats import shown

EVENING = dt.datetime(2021, 7, 4, 18, 5, 9)


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (0.35, "0%", "35%"),
        (0.1234, "0.0%", "12.3%"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (0.5, "#.##", ".5"),
        (0, "#,##0", "0"),
        (7, "000", "007"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (1234567, '0.0,,"M"', "1.2M"),
        (4.5, '"$"#,##0.00', "$4.50"),
        (-4.5, "$0.00", "-$4.50"),
        (-4.5, "#,##0.00_);[Red](#,##0.00)", "(4.50)"),
        (-0.001, "0.0", "0.0"),
        (4.5, "#,##0.00\\ [$€-407]", "4.50 €"),
        (4.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$4.50"),
        (0, '0;-0;"none"', "none"),
        (12, '0 "cm; wide"', "12 cm; wide"),
        (12.5, 'General" kg"', "12.5 kg"),
        (5551234, "000-0000", "555-1234"),
        (1500, '[>=1000]0.0,"k";0', "1.5k"),
        (15, '[>=1000]0.0,"k";0', "15"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00099999, "0.0E+00", "1.0E-03"),
        (12345, "##0.0E+0", "12.3E+3"),
        (1.75, "# ?/?", "1 3/4"),
        (0.5, "# ?/8", "4/8"),
        (0.1 + 0.2, "General", "0.3"),
        (1 / 3, "General", "0.333333333"),
        (4006381333931, "General", "4006381333931"),
        (100, "General", "100"),
        (1.5, "@", "1.5"),
        ("mug", '"big "@', "big mug"),
        ("mug", "0.00", "mug"),
        (EVENING, "mmm yyyy", "Jul 2021"),
        (EVENING, "dd/mm/yy hh:mm", "04/07/21 18:05"),
        (EVENING, "[$-409]dddd, mmmm d", "Sunday, July 4"),
        (EVENING, "h:mm AM/PM", "6:05 PM"),
        (EVENING.time(), "mm:ss", "05:09"),
        (dt.timedelta(hours=30, minutes=2), "[h]:mm", "30:02"),
        (dt.datetime(2021, 7, 4), "mm-dd-yy", "2021-07-04"),
    ],
)
def test_number_formats(value, code, expected):
    assert shown(value, code) == expected


def workbook(path, rows, **formats):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, code in formats.items():
        book.active[cell].number_format = code
    book.save(path)
    return path


def edit_sheet(path, change):
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:
        for name, content in parts.items():
            book.writestr(name, change(content) if name.endswith("sheet1.xml") else content)


def test_captions_are_formatted_and_ids_and_other_columns_are_not(tmp_path):
    write_images(tmp_path, "1200.jpg")
    rows = [["image", "wool", "price"], [1200, 0.65, 9.5, None, "a note without a header"]]
    path = workbook(tmp_path / "t.xlsx", rows, A2="#,##0", B2="0%", C2="£0.00")
    (entry,) = read(path, caption_template="{wool} wool for {price}").entries
    assert (entry.name, entry.captions) == ("1200.jpg", ["65% wool for £9.50"])
    assert entry.extras["wool"] == "0.65"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (b"><f>A9</f><v/>", None),
        (b"><f>A9</f><v>0</v>", None),
        (b' t="str"><f>A9</f><v>lid</v>', ["Tin lid"]),
        (b' t="str"><f>A9</f><v></v>', ["Tin"]),
    ],
)
def test_a_formula_without_a_stored_value_rejects_its_row(tmp_path, stored, expected):
    write_images(tmp_path, "a.jpg", "b.jpg")
    rows = [["image", "x", "y", "unused"], ["a.jpg", "Tin", 77], ["b.jpg", "Oak", "box", "=1+1"]]
    path = workbook(tmp_path / "t.xlsx", rows)
    edit_sheet(path, lambda xml: xml.replace(b' t="n"><v>77</v>', stored))
    examples = read(path, caption_template="{x} {y}")
    texts = {entry.name: entry.captions for entry in examples.entries}
    assert (texts.get("a.jpg"), texts["b.jpg"]) == (expected, ["Oak box"])
    assert [row.detail[:7] for row in examples.rejections] == ([] if expected else ["cell C2"])


def test_a_sheet_that_is_cut_off_is_refused(tmp_path):
    write_images(tmp_path, "a.jpg")
    path = workbook(tmp_path / "t.xlsx", [["image", "caption"], *[["a.jpg", "x"]] * 900])
    assert len(captions(path)["a.jpg"]) == 900
    edit_sheet(path, lambda xml: xml[:-500])
    assert "t.xlsx is not a whole xlsx" in refusal(path)
