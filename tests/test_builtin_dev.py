"""The dev tools that need no network."""

import base64
import json
import uuid

import pytest

from support import wait_for
from support.builtin import speaking

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("dev"), env={"TZ": "CST-8"}) as speaker:
        yield speaker


def test_json_is_indented(speaker):
    value = {"名": [1, {}, [], None, 'a"],{:\\'], "b": {"c": True}}
    wanted = json.dumps(value, indent=2, ensure_ascii=False)
    assert speaker.ok("json_format", input=json.dumps(value, ensure_ascii=False)) == wanted
    assert speaker.ok("json_format", input=value) == wanted


def test_json_keeps_numbers_and_repeated_keys_as_written(speaker):
    assert speaker.ok("json_format", input='{"a":1.10,"a":1e999}') == '{\n  "a": 1.10,\n  "a": 1e999\n}'


@pytest.mark.parametrize(
    ("tool", "text", "result"),
    [
        ("base64_encode", "你好", "5L2g5aW9"),
        ("base64_decode", "5L2g\n5aW9", "你好"),
        ("base64_decode", "Pz8-Pw", "??>?"),
        ("url_encode", "你 a/b&c=~", "%E4%BD%A0%20a%2Fb%26c%3D~"),
        ("url_decode", "%E4%BD%A0%20a%2Fb%", "你 a/b%"),
        ("hash_calc", "abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
    ],
)
def test_known_values(speaker, tool, text, result):
    assert speaker.ok(tool, text=text) == result


@pytest.mark.parametrize(
    ("algorithm", "start"),
    [("MD5", "90015098"), ("SHA-1", "a9993e36"), ("sha512", "ddaf35a1"), ("sha3_256", "3a985da7")],
)
def test_hash_algorithms_in_any_spelling(speaker, algorithm, start):
    assert speaker.ok("hash_calc", text="abc", algorithm=algorithm).startswith(start)


@pytest.mark.parametrize(
    ("tool", "arguments", "word"),
    [
        ("json_format", {"input": '{\n"a" 1}'}, "line 2"),
        ("json_format", {"input": "[NaN]"}, "NaN"),
        ("base64_decode", {"text": "not base64!"}, "not Base64"),
        ("base64_decode", {"text": "/w=="}, "binary"),
        ("url_decode", {"text": "%C4%E3"}, "UTF-8"),
        ("hash_calc", {"text": "a", "algorithm": "crc"}, "sha256"),
        ("timestamp_convert", {"input": "2023-02-30"}, "no such day"),
        ("timestamp_convert", {"input": "teatime"}, "2030-01-31"),
        ("regex_test", {"pattern": "(", "text": ""}, "not valid"),
        ("regex_test", {"pattern": "a{99999999999}", "text": ""}, "not valid"),
    ],
)
def test_bad_input_is_explained(speaker, tool, arguments, word):
    assert word in speaker.fails(tool, **arguments)


@pytest.mark.parametrize(
    "given",
    [1700000000, "1700000000000", "2023-11-15 06:13:20", "2023-11-14T22:13:20Z", "2023年11月14日 17:13:20 -05:00"],
)
def test_timestamps_convert_both_ways(speaker, given):
    assert speaker.ok("timestamp_convert", input=given).splitlines() == [
        "2023-11-15 06:13:20 Wednesday (UTC+08:00)",
        "UTC: 2023-11-14T22:13:20Z",
        "Unix: 1700000000 s, 1700000000000 ms",
    ]


def test_a_timestamp_keeps_its_milliseconds(speaker):
    assert "1700000000123 ms" in speaker.ok("timestamp_convert", input="2023-11-14T22:13:20.123Z")


def test_uuids_are_distinct_and_of_version_4(speaker):
    lines = speaker.ok("uuid_gen", count=20).splitlines()
    assert len(set(lines)) == 20
    assert all((str(uuid.UUID(line)), uuid.UUID(line).version) == (line, 4) for line in lines)


@pytest.mark.parametrize("pattern", [r"(\d+)(元)?", r"(?:(\d+)(元)?){1}"], ids=["plain", "repeated group"])
def test_a_regex_gives_places_and_groups(speaker, pattern):
    text = speaker.ok("regex_test", pattern=pattern, text="🙂12元 7")
    assert text == '2 match(es)\n@1: 12元 ["12","元"]\n@5: 7 ["7",null]'
    assert speaker.ok("regex_test", pattern=pattern, text="none") == "0 match(es)"


def test_a_regex_with_many_matches_says_that_there_are_more(speaker):
    head, *matches = speaker.strain("regex_test", pattern=".", text="a" * 900_000).text.splitlines()
    assert "+" in head and len(matches) == 50


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("(a+)+$", "a" * 60 + "b"),
        ("a?" * 50 + "a" * 50, "a" * 50),
        (".*.*.*b", "a" * 5000),
        (r"()\1{9999999}b", "a" * 99),
    ],
    ids=["nested", "optional", "polynomial", "empty backreference"],
)
def test_a_catastrophic_regex_is_stopped(speaker, pattern, text):
    result = speaker.strain("regex_test", pattern=pattern, text=text)
    assert result.is_error and "Simplify" in result.text
    wait_for(lambda: not speaker.home.bridge.descendants(), "the matcher to end")


def test_a_regex_that_is_slow_to_compile_holds_up_no_ping(speaker):
    result = speaker.strain("regex_test", pattern="(?i)" + "[\x01-\uffff]" * 195, text="a")
    assert result.text == "0 match(es)" or "Simplify" in result.text


def test_large_inputs_are_converted_whole(speaker):
    text = "汉a " * 80_000
    assert speaker.strain("base64_encode", text=text).text == base64.b64encode(text.encode()).decode()
    assert (
        speaker.strain("url_decode", text=speaker.strain("url_encode", text="汉a " * 50_000).text).text
        == text[:150_000]
    )
    assert json.loads(speaker.strain("json_format", input=str([1] * 300_000)).text) == [1] * 300_000


@pytest.mark.parametrize("text", ["[" * 500_000, "[" * 400 + "1," * 400_000 + "1" + "]" * 400], ids=["deep", "wide"])
def test_json_that_would_swell_is_refused(speaker, text):
    result = speaker.strain("json_format", input=text)
    assert result.is_error and ("nested too deeply" in result.text or "8 MB" in result.text)
