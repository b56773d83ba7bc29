"""Traces in the formats that Azure, BurstGPT and Bailian publish, and their units of time."""

import gzip
import json

import pytest

from cluster.tools.traffic import trace_file
from cluster.tools.traffic.trace_file import read_trace
from protocol.errors import SetupError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-01 09:00:00.1000000,1900,12
2024-03-01 09:00:02.6000000,450,30
"""
BURST = """Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type
7,,2,GPT-4,1900,12,1912,API log
8,,0,GPT-4,0,0,0,API log
9.5,a1,3,ChatGPT,450,30,480,Conversation log
"""  # noqa: E501
EXPECTED = [(0, 1900, 12), (2.5, 450, 30)]


def read(tmp_path, content, **options):
    path, warnings = tmp_path / "trace", []
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    requests = read_trace(path, warn=warnings.append, **options)
    return [(each.at_s, each.prompt_tokens, each.output_tokens) for each in requests], warnings


def json_lines(times, **more):
    rows = [{"timestamp": at, "input_length": 300, "output_length": 20} | more for at in times]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        BURST,
        gzip.compress(AZURE.replace("\n", "\r\n").encode("utf-8-sig")),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.replace("00:00.1000000", "00:00.1+00:00").replace(
            "09:00:02.6000000", "10:00:02.6+01"
        ),
        f"Requests of March\n\n{AZURE.lower()},,\n# the end\n",
        AZURE.replace("1900", '"1,900"').replace(",450,", " , 450.0 ,"),
        AZURE.replace("12\n", "12\n\ufeffTIMESTAMP,ContextTokens,GeneratedTokens\n"),
        "sep=;\n" + BURST.replace(",", ";").replace("9.5", "9,5").replace("1900", "1.900"),
        AZURE.replace("1900", "1.9E+03").replace("2024-03-01", "2024/03/01"),
        BURST.replace("API log", '"API,\nlog"'),
        "output_length,input_length,timestamp\n30,450,3500\n12,1900,1000\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE.replace("ContextTokens", "Context"), "line 1: .*header needs the columns"),
        (AZURE.replace("2024-03-01 09:00:02", "01/03/2024 09:00:02"), "line 3: .*'01/03/2024"),
        (AZURE.replace("2024-03-01 09:00:02.6000000", "2.6"), "some timestamps are dates"),
        (AZURE.replace("1900", "1,900"), "line 2: this row has 4 columns"),
        (AZURE.replace(",30", ""), "line 3: this row has 2 columns"),
        (AZURE.replace("450", "n/a"), "line 3: the input_length is 'n/a'"),
        (AZURE.replace("450", "2.000"), "line 3: the input_length is '2.000'"),
        (AZURE.replace("450", "99999999999"), "line 3: .*input_length"),
        (BURST.replace("9.5", "#N/A"), "line 4: the timestamp is '#N/A'"),
        (BURST.replace(",", ";").replace("9.5", "1.180"), "line 4: .*thousands or a fraction"),
        (BURST.replace("9.5", "nan"), "line 4: .*timestamp"),
        (BURST.replace("ChatGPT", '"ChatGPT'), "line 4: unexpected end"),
        (BURST.replace("9.5", "90000"), "line 4: .*not in seconds, give their --time-unit"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, content)


def test_bailian_counts_in_seconds(tmp_path):
    rows, warnings = read(tmp_path, json_lines([0.25, 10.25, 20.25], chat_id=1, parent_chat_id=-1))
    assert ([at_s for at_s, _, _ in rows], warnings) == ([0, 10, 20], [])


@pytest.mark.parametrize(
    ("start", "evidence"), [(250, "one request in 500 s"), (1.7e12, "Unix time in milliseconds")]
)
def test_a_bailian_trace_that_was_converted_to_milliseconds_is_doubted(tmp_path, start, evidence):
    content = json_lines([start, start + 500, start + 1000], parent_chat_id=-1)
    _, (warning,) = read(tmp_path, content)
    assert all(each in warning for each in ("read as seconds", evidence, "--time-unit ms."))
    rows, warnings = read(tmp_path, content, time_unit="ms")
    assert (rows[-1][0], warnings) == (1, [])


@pytest.mark.parametrize(
    ("times", "unit", "evidence"),
    [
        ([0, 10, 20], "s", "100 requests/s"),
        ([0.5, 600.5], "s", "fractions"),
        ([1_700_000_000, 1_700_000_600], "s", "Unix time in seconds"),
        ([1.7e15, 1.7e15 + 2e6], "us", "Unix time in microseconds"),
    ],
)
def test_a_doubtful_unit_is_named_until_the_flag_settles_it(tmp_path, times, unit, evidence):
    span = times[-1] - times[0]
    rows, (warning,) = read(tmp_path, json_lines(times))
    assert rows[-1][0] == span / 1e3
    assert all(each in warning for each in ("milliseconds", evidence, f"--time-unit {unit}."))
    rows, warnings = read(tmp_path, json_lines(times), time_unit=unit)
    assert (rows[-1][0], warnings) == (span / {"s": 1, "us": 1e6}[unit], [])


@pytest.mark.parametrize("times", [[0, 0], [0, 300, 900], [1.7e12, 1.7e12 + 1.5]])
def test_plausible_milliseconds_get_no_warning(tmp_path, times):
    assert read(tmp_path, json_lines(times))[1] == []


def test_a_trace_with_too_many_requests_can_be_replayed_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_REQUESTS", 3)
    content = json_lines([9000, 3000, 7000, 1000, 8000])
    with pytest.raises(SetupError, match=r"line 4: .*pass --requests"):
        read(tmp_path, content)
    assert [row[0] for row in read(tmp_path, content, most_requests=2)[0]] == [0, 2]
