"""Reads a trace that is a table with a header, as Azure's and BurstGPT's are."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from cluster.tools.traffic.trace_row import NumberedRow, Row, TimeUnit
from protocol.text_file import line_error

# A header's names, in lower case and with letters only: Azure's, BurstGPT's and the usual others.
_COLUMNS = {
    "timestamp": ("timestamp",),
    "input_length": (
        "contexttokens",
        "requesttokens",
        "inputlength",
        "inputtokens",
        "prompttokens",
    ),
    "output_length": (
        *("generatedtokens", "responsetokens", "outputlength", "outputtokens"),
        "completiontokens",
    ),
    "hash_ids": ("hashids",),
    "model": ("model",),
}
_REQUIRED = {"timestamp", "input_length", "output_length"}
# BurstGPT and Bailian count in seconds, and only they have these columns.
_SECONDS_MARKS = {"requesttokens", "parentchatid"}
_DELIMITERS = ",;\t|"
# A title or notes may come before the header.
_MOST_LINES_BEFORE_HEADER = 20
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'\s\u2019])\d{3}(\1\d{3})*")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")


@dataclass(frozen=True)
class _Header:
    delimiter: str
    names: list[str]
    # By the key of `Row`.
    places: dict[str, int]

    @classmethod
    def parse(cls, line: str) -> "_Header | None":
        for delimiter in _DELIMITERS:
            names = _names(line.split(delimiter))
            places = {
                key: names.index(name)
                for key, known in _COLUMNS.items()
                for name in reversed(known)
                if name in names
            }
            if places.keys() >= _REQUIRED:
                return cls(delimiter, names, places)
        return None

    @property
    def unit(self) -> TimeUnit | None:
        return "s" if _SECONDS_MARKS.intersection(self.names) else None


def csv_rows(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[NumberedRow]:
    """`lines` are numbered. Rows with no prompt tokens, which are failed requests, are left out."""
    header_line, header = _find_header(path, lines)
    reader = csv.reader(
        (line for _, line in lines), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    number = header_line + 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if _is_data(cells, header) and (row := _row(number, cells, header)):
                yield row
            number = header_line + reader.line_num + 1
    except (ValueError, csv.Error) as error:
        raise line_error(path, number, str(error)) from None


def _find_header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[int, _Header]:
    first_line = 0
    for number, line in lines:
        first_line = first_line or number
        if header := _Header.parse(line):
            return number, header
        if number >= first_line + _MOST_LINES_BEFORE_HEADER:
            break
    cause = (
        "this is neither a JSON object nor the header of a CSV trace. A header needs the columns "
        "TIMESTAMP, ContextTokens and GeneratedTokens (Azure), Timestamp, Request tokens and "
        "Response tokens (BurstGPT), or timestamp, input_length and output_length"
    )
    raise line_error(path, first_line, cause)


def _names(cells: list[str]) -> list[str]:
    return [re.sub("[^a-z]", "", cell.lower()) for cell in cells]


def _is_data(cells: list[str], header: _Header) -> bool:
    # A whole row that starts with # has a spreadsheet's error, such as #N/A, and is no comment.
    is_comment = bool(cells) and cells[0].startswith("#") and len(cells) != len(header.names)
    # Files that were joined repeat their header.
    return any(cells) and not is_comment and _names(cells) != header.names


def _row(number: int, cells: list[str], header: _Header) -> NumberedRow | None:
    width = len(header.names)
    if len(cells) <= max(header.places[key] for key in _REQUIRED) or any(cells[width:]):
        raise ValueError(f"this row has {len(cells)} columns, but the header has {width}")
    values = {key: cells[at] for key, at in header.places.items() if at < len(cells)}
    lengths = {key: _count(key, values[key]) for key in ("input_length", "output_length")}
    if not lengths["input_length"]:
        return None
    is_dated = bool(_DATE.match(time := values["timestamp"]))
    fields = {
        "timestamp": _date_s(time) if is_dated else _time(time, header.delimiter),
        **lengths,
        "hash_ids": re.findall(r"[\w-]+", values.get("hash_ids", "")),
        "model": values.get("model"),
    }
    return NumberedRow(number, msgspec.convert(fields, Row), header.unit, is_dated)


def _count(key: str, text: str) -> int:
    # A count has no fraction, so 1.024 can only be 1,024. But 1.000 could also be 1.
    if (grouped := _GROUPED_DIGITS.fullmatch(text)) and not re.fullmatch(r"\d+\.000", text):
        return int(text.replace(grouped[1], ""))
    is_number = re.fullmatch(r"\+?\d{1,18}([.,]\d+)?([eE]\+?\d\d?)?", text)
    if grouped or not is_number or (count := float(text.replace(",", "."))) % 1:
        raise ValueError(f"the {key} is {text[:40]!r}, but must be a whole number, as in 1000")
    return int(count)


def _time(text: str, delimiter: str) -> float:
    # Spreadsheets separate columns with semicolons where the comma is the decimal mark.
    if delimiter == ";" and "." in text and _GROUPED_DIGITS.fullmatch(text):
        raise ValueError(
            f"the point in the timestamp {text!r} may mark thousands or a fraction; "
            "write fractions with a comma, and thousands with no mark"
        )
    try:
        return float(text.replace(",", ".") if delimiter == ";" else text)
    except ValueError:
        raise _bad_time(text) from None


def _date_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise _bad_time(text) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _bad_time(text: str) -> ValueError:
    return ValueError(
        f"the timestamp is {text[:40]!r}, but must be a number, as in 1234.5, "
        "or a date and time, as in 2024-03-01 09:00:02.6"
    )
