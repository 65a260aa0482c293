"""An upstream's schemas as models' APIs take them, and its arguments as models send them."""

import json
import random
import re

import jsonschema
import pytest

from support.builtin import speaking
from support.upstreams import PATIENT, offering, tool, upstream
from xiaozhi_bridge import CLOUD, RELAY, PlainSchema, Schema

TEXT, WHOLE, NUMBER, TRUTH, NULL = ({"type": kind} for kind in ("string", "integer", "number", "boolean", "null"))
PLAINEST = {"type", "description", "properties", "required", "items", "enum"}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def check_accepted(schema, keywords=()):
    """The rules that one provider or another is reported to enforce. Without `keywords`, Gemini's as well."""
    assert set(schema) <= PLAINEST | set(keywords), schema
    assert schema["type"] in ("string", "integer", "number", "boolean", "array", "object")
    assert ("items" in schema) == (schema["type"] == "array")
    assert schema["type"] == "object" or not {"properties", "required"} & set(schema)
    assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
    assert schema.get("enum", "absent") and all(choice != "" for choice in schema.get("enum", ()))
    assert keywords or all(isinstance(choice, str) for choice in schema.get("enum", ()))
    for child in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        check_accepted(child, keywords)


PROPERTIES = {
    "text": TEXT,
    "count": WHOLE,
    "ratio": NUMBER,
    "flag": TRUTH,
    "file_name": TEXT,
    "$filter": TEXT,
    "mode": {"type": "string", "enum": ["cool", "fan-only", ""]},
    "level": {"enum": [1, 2]},
    "maybe": {"anyOf": [WHOLE, NULL], "default": None},
    "either": {"type": ["integer", "string"]},
    "numbers": array(WHOLE, minItems=1),
    "words": array({"type": "string", "pattern": r"\p{L}+", "format": "uri"}),
    "anything": {},
    "bag": {"type": "array"},
    "pair": {"type": "array", "prefixItems": [TEXT, NUMBER]},
    "scores": {"type": "object", "additionalProperties": NUMBER},
    "tree": {"$ref": "#/$defs/tree"},
    "both": {"allOf": [record(a=WHOLE), {"$ref": "#/$defs/tree"}]},
    "shape": {"oneOf": [record(kind={"const": "dot"}, size=TEXT), record(kind={"const": "box"}, size=WHOLE)]},
    "strict": record(a=WHOLE) | {"additionalProperties": False},
    "power": {"enum": ["None", "Low"]},
    "zod": {"anyOf": [{"anyOf": [{"not": {}}, WHOLE]}, NULL]},
    "some": {"anyOf": [array(TEXT), TEXT]},
    "width": {"anyOf": [{"const": "auto"}, NUMBER]},
    "season": {"oneOf": [{"const": 1, "description": "cool"}, {"const": 2, "description": "heat"}]},
    "edit": record("new", new=TEXT, note=TEXT),
}
FORM = tool("form", properties=PROPERTIES, **{"$defs": {"tree": record(n=WHOLE, kids=array({"$ref": "#/$defs/tree"}))}})

CONVERTED = [
    ({"text": "书房", "file_name": "", "count": "", "flag": None, "ratio": " ", "maybe": "null"}, {"text": "书房"}),
    (
        {"count": "2", "ratio": "2.5", "flag": "False", "maybe": "３"},
        {"count": 2, "ratio": 2.5, "flag": False, "maybe": 3},
    ),
    ({"count": "12345678901234567891", "ratio": "-3"}, {"count": 12345678901234567891, "ratio": -3}),
    ({"count": 2.0, "text": 13912345678, "flag": 1}, {"count": 2, "text": "13912345678", "flag": True}),
    ({"mode": "Fan Only", "level": "2"}, {"mode": "fan-only", "level": 2}),
    ({"numbers": '[1, "2"]', "words": "['a', 'b']"}, {"numbers": [1, 2], "words": ["a", "b"]}),
    ({"numbers": "3", "words": "a, b"}, {"numbers": [3], "words": ["a, b"]}),
    ({"numbers": [], "words": []}, {"words": []}),
    ({"pair": [1, "2"], "scores": '{"a": "1.5"}'}, {"pair": ["1", 2], "scores": {"a": 1.5}}),
    (
        {"tree": {"kids": '[{"n": "1", "kids": {"kids": [{"n": "3", "kids": ""}]}}]'}},
        {"tree": {"kids": [{"n": 1, "kids": [{"kids": [{"n": 3}]}]}]}},
    ),
    (
        {"power": "none", "zod": "2", "some": '["a"]', "width": "3"},
        {"power": "None", "zod": 2, "some": ["a"], "width": 3},
    ),
    ({"text": ["书房"], "file_name": [], "count": {}}, {"text": "书房"}),
    ({"words": "[重要] 花生", "numbers": "255, 0,0"}, {"words": ["[重要] 花生"], "numbers": [255, 0, 0]}),
    ({"shape": {"kind": "Box", "size": "3"}}, {"shape": {"kind": "box", "size": 3}}),
    ({"both": {"a": "1", "n": "2"}}, {"both": {"a": 1, "n": 2}}),
    ({"shape": {"kind": "box", "size": "3"}}, {"shape": {"kind": "box", "size": 3}}),
    ({"edit": {"new": "", "note": ""}}, {"edit": {"new": ""}}),
    ({"fileName": "a", "_filter": "b", "Count": "1"}, {"file_name": "a", "$filter": "b", "count": 1}),
]
UNCHANGED = [
    {"text": "007", "file_name": "[1]", "either": "2", "anything": "2", "bag": ["1", 2]},
    {"text": "null", "file_name": " ", "mode": "", "count": 0, "flag": False},
    {"shape": {"kind": "dot", "size": "3"}},
    {"count": "many", "flag": "perhaps", "ratio": "nan", "numbers": "[1,", "mode": "hot", "maybe": "2.5"},
    {"count": True, "ratio": "1 2", "maybe": "10²"},
    {"unheard_of": "", "file_name": "a", "fileName": "b"},
]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemas")
    (folder / "tools.json").write_text(json.dumps([FORM]))
    with speaking(folder, "list_wait = 30", upstream("up", "--tools-file", folder / "tools.json")) as speaker:
        yield speaker


@pytest.mark.e2e
@pytest.mark.parametrize(("sent", "meant"), CONVERTED + [(sent, sent) for sent in UNCHANGED])
def test_arguments_are_converted_by_the_schema_at_any_depth(speaker, sent, meant):
    for call in (("up_form", sent), ("call_tool", {"name": "up_form", "arguments": json.dumps(sent)})):
        assert json.dumps(speaker.link.call(*call).json()["arguments"]) == json.dumps(meant)


@pytest.mark.e2e
def test_an_argument_that_the_schema_rules_out_is_refused_rather_than_ignored(speaker):
    assert "no argument b. Use: a." in speaker.fails("up_form", strict={"b": 1})


@pytest.mark.e2e
def test_an_agents_arguments_and_schemas_stay_as_they_are(speaker):
    agent = speaker.home.mcp("--as", "codex", "--tools", "up")
    assert agent.tools()["up_form"]["inputSchema"] == FORM["inputSchema"]
    for sent, _ in CONVERTED:
        assert json.dumps(agent.call("up_form", sent).json()["arguments"]) == json.dumps(sent)


def test_every_listed_schema_is_one_that_the_providers_take(home, cloud, relay):
    ends = f"[endpoint a]\nurl = {cloud.url()}\n[endpoint b]\nurl = {relay.url()}"
    home.configure(PATIENT + "enable = shell", ends, offering(home, "up", [FORM]))
    home.start()
    lists = {("default", "minimum", "maximum"): cloud.wait_link().listed, (): relay.wait_link().handshake()}
    for keywords, listed in lists.items():
        for entry in listed.values():
            check_accepted(entry["inputSchema"], keywords)
        properties = listed["up_form"]["inputSchema"]["properties"]
        assert all(re.fullmatch(r"[\w.-]+", name) for name in properties) and len(properties) == len(PROPERTIES)
        assert properties["maybe"] == properties["zod"] == WHOLE
        assert properties["width"] == TEXT | {"description": "(such as auto; or number)"}
        assert properties["season"]["description"].startswith("(1: cool; 2: heat")
        assert properties["scores"]["description"] == "(each value: number)"
        assert properties["either"] == WHOLE | {"description": "(or string)"}
        assert properties["shape"]["properties"]["kind"] == TEXT | {"enum": ["dot", "box"]}
    assert properties["level"] == WHOLE | {"description": "(one of 1, 2)"}
    assert listed["search_web"]["inputSchema"]["properties"]["count"]["description"] == "(default 8; maximum 20)"


KEYWORDS = """type properties required items prefixItems enum const anyOf oneOf allOf $ref additionalProperties default
    minimum description a b""".split()
ATOMS = [None, True, False, 0, 2.5, "", "2", "a", "[1]", "#", "#/a", "#/properties/a", "#/anyOf/0"]
ATOMS += "string integer array object null".split() * 2


def junk(rng, depth, keys=KEYWORDS):
    shape = rng.random() if depth else 1
    if shape < 0.5:
        return {rng.choice(keys): junk(rng, depth - 1, keys) for _ in range(rng.randrange(5))}
    return [junk(rng, depth - 1, keys) for _ in range(rng.randrange(4))] if shape < 0.7 else rng.choice(ATOMS)


@pytest.mark.parametrize("seed", range(4))
def test_any_json_at_all_becomes_an_accepted_schema_and_converts_without_error(seed):
    rng = random.Random(seed)
    for _ in range(500):
        root = {"properties": {"a": junk(rng, 4), "b": junk(rng, 4)}, rng.choice(KEYWORDS): junk(rng, 3)}
        before = json.dumps(root)
        for door in (CLOUD, RELAY):
            plain = PlainSchema(root, 0, door.keywords).build()
            check_accepted(plain, door.keywords)
        jsonschema.Draft202012Validator.check_schema(plain)
        try:
            Schema(root).convert({"a": junk(rng, 3, "ab"), "b": junk(rng, 3, "ab")}, root)
        except Exception as error:
            assert "no argument" in str(error)
        assert json.dumps(root) == before
