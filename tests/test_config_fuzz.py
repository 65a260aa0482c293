"""Seeded fuzzing of what reads and edits text that people wrote: .env, bridge.ini and pasted JSON."""

import json
import random
import time

import pytest

import xiaozhi_bridge as xb

ROUNDS = 1500
PIECES = [
    *"ab_Z09 \t=:#;%$\\/\"'[]{},.-*<>&?@",
    *"“”‘’＝：，茶\u3000\u00a0\ufeff\u200b\u2028\x85\x0b\x0c\x1c\0İß²😀",
    *["${", "${A}", "//", "/*", "*/", "```", ",]", ", }", "export ", "://", "nan", "1e999"],
]
BREAKS = ["\n", "\r\n", "\r"]

INI = """\
# 我的配置
[bridge]
language = en
max_calls = 8
enable = shell

[panel]  ; local only
listen = 127.0.0.1:0
allow = 192.168.1.0/24

[endpoint 客厅]
# from the console
url = ws://127.0.0.1:9/mcp/?token=a%2Bb=
  user: 小智A
tools = *, -files

[upstream memory]
command = npx -y "my server"
env.FILE = C:\\data\\memory.jsonl
; timeout = 5

[upstream ha]
url = http://127.0.0.1:9/mcp
header.Authorization = Bearer abcdefgh

[tool wake]
command = etherwake {mac}
arg.mac = Address

[agent codex]
webhook = http://127.0.0.1:9/hook
"""


@pytest.fixture
def chance():
    return random.Random(1)


def noise(chance, longest=8, pieces=PIECES):
    return "".join(chance.choices(pieces, k=chance.randint(0, longest)))


def mutated(chance, text):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(text) + 1)
        text = text[:start] + noise(chance, 2, PIECES + BREAKS * 3) + text[start + chance.choice([0, 0, 1, 5]) :]
    return text


def any_json(chance, depth=3, keys=None):
    kind = chance.randrange(4 if depth else 2)
    if kind < 2:
        return noise(chance, pieces=PIECES + BREAKS) if kind else chance.choice([None, True, False, 0, -1.5, 10**20])
    items = [any_json(chance, depth - 1, keys) for _ in range(chance.randrange(4))]
    return items if kind == 2 else {chance.choice(keys) if keys else noise(chance): item for item in items}


def comments(ini):
    return [line for line in ini.lines if line.strip().startswith(("#", ";"))]


def test_dotenv_gives_back_the_values_that_were_written(chance):
    for _ in range(ROUNDS):
        expected, lines = {}, []
        for name in chance.sample(["A", "TOKEN", "URL_1", "EXPORT", "SET", "SETTING"], 3):
            quote = chance.choice(["", '"', "'"])
            value = noise(chance).replace(quote, "") if quote else "x" + "".join(noise(chance).split())
            expected[name] = value
            start, equals = chance.choice(["", "  ", "export "]), chance.choice(["=", "= ", " = "])
            lines += [f"{start}{name}{equals}{quote}{value}{quote}{chance.choice(['', ' ', ' # note'])}"]
            lines += chance.choice([[], [""], ["#" + noise(chance)]])
        text = chance.choice(BREAKS).join(lines)
        assert xb.parse_dotenv(text) == (expected, []), text


def test_a_spoiled_dotenv_line_is_read_or_reported_and_spoils_no_other(chance):
    for _ in range(ROUNDS):
        line = chance.choice(["", "B=", "B"]) + noise(chance)
        values, problems = xb.parse_dotenv(f"FIRST=1\n{line}\nLAST=2")
        assert (values.pop("FIRST"), values.pop("LAST")) == ("1", "2"), line
        assert len(values) + len(problems) == (line.strip()[:1] not in ("", "#")), line
        assert all(problem.text.en.startswith(".env line 2: ") for problem in problems)


def test_a_spoiled_config_loads_or_names_a_line(chance, tmp_path):
    for _ in range(ROUNDS):
        text = mutated(chance, INI)
        try:
            complaints = [fault.text.en for fault in xb.read_config(str(tmp_path), ini=xb.Ini(text)).faults]
        except xb.Fault as fault:
            complaints = [fault.text.en]
        for complaint in complaints:
            assert complaint.startswith("bridge.ini line "), text


def test_a_spoiled_config_is_always_taken_by_a_running_bridge_and_changes_no_global(chance, tmp_path):
    (tmp_path / ".env").write_text("A=a-value-from-dotenv")
    earlier = xb.read_config(str(tmp_path), ini=xb.Ini(INI))
    for _ in range(ROUNDS):
        text = mutated(chance, INI)
        config = xb.read_config(str(tmp_path), earlier, xb.Ini(text))
        assert all(endpoint.url for endpoint in config.all(xb.Endpoint)), text
        assert all(group in text for member in config.all(xb.Member) for group in member.enable), text
    assert xb.SECRETS.hide_broadly("a-value-from-dotenv") == "a-value-from-dotenv"


def test_edits_change_what_they_name_and_keep_every_comment(chance):
    for _ in range(ROUNDS // 5):
        ini = xb.Ini(mutated(chance, INI.replace("\n", chance.choice(BREAKS))))
        if ini.faults:
            continue
        expected, kept = {name: dict(keys) for name, keys in ini.sections.items()}, comments(ini)
        for step in range(8):
            section, action = chance.choice([*expected, f"agent new{step}"]), chance.random()
            if action < 0.2 and section in expected:
                ini.remove(section)
                del expected[section]
            elif action < 0.4 and section in expected:
                ini.rename(section, f"tool 新{step}")
                expected[f"tool 新{step}"] = expected.pop(section)
            else:
                keys = chance.sample(["url", "user", "command", "env.FILE", "language"], 2)
                values = {key: chance.choice([None, noise(chance).strip()]) for key in keys}
                ini.update(section, values)
                merged = expected.get(section, {}) | values
                expected[section] = {key: value for key, value in merged.items() if value is not None}
            saved = xb.Ini(ini.text())
            assert (saved.sections, comments(saved)) == (expected, kept), ini.text()


def test_an_edit_cannot_add_a_line_of_its_own(chance):
    for _ in range(ROUNDS // 3):
        ini = xb.Ini(INI)
        before = ini.text()
        try:
            ini.update(
                "upstream memory", {"env.X" + noise(chance, 2, PIECES + BREAKS): noise(chance, 4, PIECES + BREAKS)}
            )
        except xb.Fault:
            assert ini.text() == before
        else:
            assert len(xb.Ini(ini.text()).lines) == len(INI.splitlines()) + 1


def pasted(chance, value):
    """JSON with comments, odd spaces and trailing commas between its tokens."""

    def gap():
        remark = noise(chance).replace("*", "")
        return chance.choice(["", "", " ", "\r\n", "\u3000", "\u00a0", f"//{remark}\n", f"/*{remark}*/"])

    if isinstance(value, dict):
        ends, items = "{}", [f"{pasted(chance, key)}:{pasted(chance, item)}" for key, item in value.items()]
    elif isinstance(value, list):
        ends, items = "[]", [pasted(chance, item) for item in value]
    else:
        return gap() + json.dumps(value, ensure_ascii=chance.random() < 0.3) + gap()
    return gap() + ends[0] + ",".join(items) + chance.choice(["", ","]) * bool(items) + gap() + ends[1]


def test_pasted_json_means_what_the_plain_json_means(chance):
    for _ in range(ROUNDS):
        value = {"key": any_json(chance)}
        text = chance.choice(["{}", "```json\n{}\n```", "\ufeff{}"]).format(pasted(chance, value))
        assert xb.parse_pasted_json(text) == value, text


def test_spoiled_json_is_read_or_refused_with_its_place(chance):
    for _ in range(ROUNDS):
        text = mutated(chance, json.dumps({"key": any_json(chance)}, indent=1, ensure_ascii=False))
        try:
            value = xb.parse_pasted_json(text)
        except xb.Fault as fault:
            assert fault.text.en.startswith("Not JSON: line "), text
        else:
            assert value == xb.json_or(text, value), text


@pytest.mark.parametrize("piece", ['"', '"\\', "/*", ", ", ",", " ", "[", "“", "`"])
def test_long_runs_of_one_thing_take_no_quadratic_time(piece):
    run, began = piece * 40_000, time.process_time()
    with pytest.raises(xb.Fault):
        xb.parse_pasted_json("{" + run)
    xb.parse_dotenv(f"A=x{run}x\nB={run}")
    assert xb.Ini(f"[bridge]\ncity = {run}x\n[{run}x").faults
    assert time.process_time() - began < 2


def test_an_imported_server_gets_the_words_and_variables_that_the_json_gave(chance, tmp_path):
    pieces = [piece for piece in PIECES if "$" not in piece]
    for _ in range(ROUNDS // 3):
        args = [noise(chance, 4, pieces) for _ in range(chance.randrange(4))]
        entry = {"command": "npx", "args": args, "env": {"VALUE": noise(chance, 4, pieces)}}
        editor = xb.Editor(str(tmp_path))
        outcome = editor.import_json(json.dumps({"mcpServers": {"up": entry}}), "en")
        assert (outcome["taken"], [note.en for note in outcome["notes"]]) == (["upstream up"], []), entry
        (server,) = xb.read_config(str(tmp_path), ini=xb.Ini(editor.ini.text())).all(xb.Server)
        assert (list(server.command), server.env) == (["npx", *args], entry["env"])


def test_importing_any_json_leaves_a_config_that_loads(chance, tmp_path):
    (tmp_path / "bridge.ini").write_text(INI, "utf-8")
    (tmp_path / ".env").write_text("A=set")
    before = xb.read_config(str(tmp_path))
    keys = "command args env url headers type transport name cwd disabled wss username servers mcpEndpoint".split()
    for _ in range(ROUNDS // 3):
        entry = chance.choice([{"command": "npx"}, {"url": "http://127.0.0.1:9/"}, {"wss": "ws://127.0.0.1:9/"}])
        entry |= {key: any_json(chance, 2) for key in chance.sample(keys, 2)}
        data = chance.choice([{"mcpServers": {noise(chance, 2): entry}}, [entry], any_json(chance, 3, keys)])
        editor = xb.Editor(str(tmp_path))
        try:
            outcome = editor.import_json(json.dumps(data), "en")
        except xb.Fault:
            continue
        after = xb.read_config(str(tmp_path), ini=xb.Ini(editor.ini.text()))
        assert outcome["taken"] or outcome["notes"], data
        assert after.faults == [], data
        assert after.sections == before.sections | {name: after.sections[name] for name in outcome["taken"]}, data
