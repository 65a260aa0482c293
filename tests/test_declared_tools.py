"""[tool] sections: a command as a tool, with no server and no shell."""

import json
import sys

import pytest

from support import Command, alive, wait_for


def python(code, *words):
    return Command(sys.executable, "-S", "-c", code, *words)


def show_words(*words):
    return python("import json, sys; print(json.dumps(sys.argv[1:]))", *words)


def printed(text):
    """The line of JSON that a command printed. How it ended comes after that."""
    return json.loads(text.splitlines()[0])


@pytest.fixture
def link(connect):
    return connect(f"""
        [tool words]
        description = 打开书房的电脑
        command = {show_words("fixed word", "{first}", "--name={second}")}
        arg.first = The first word
        arg.second = 名字
        [tool joined]
        command = {show_words("{first}{second}")}
        arg.first = Head
        arg.second = Tail
    """)


def test_a_section_is_listed_with_its_arguments(link):
    first, second = ({"type": "string", "description": words} for words in ("The first word", "名字"))
    schema = {"type": "object", "properties": {"first": first, "second": second}, "required": ["first", "second"]}
    assert link.listed["words"] == {"name": "words", "description": "打开书房的电脑", "inputSchema": schema}


def test_an_argument_fills_exactly_one_word(link):
    for value in (
        "two words",
        "a; echo b",
        "$(echo a)",
        "`echo a`",
        "'\"",
        "*",
        "~",
        "${HOME}",
        "{second}",
        "一\n二",
        "",
    ):
        answer = printed(link.ok("words", {"first": value, "second": value}))
        assert answer == ["fixed word", value, f"--name={value}"]
    assert printed(link.ok("words", {"first": 5, "second": "-x"})) == ["fixed word", "5", "--name=-x"]


def test_an_argument_cannot_become_an_option(link):
    for value in ("-x", "--help", "-", -1):
        assert "cannot start with '-'" in link.fails("words", {"first": value, "second": "b"})
    assert "cannot start with '-'" in link.fails("joined", {"first": "", "second": "-x"})


def test_bad_arguments_are_named(link):
    assert "second is required" in link.fails("words", {"first": "a"})
    assert "no argument third" in link.fails("words", {"first": "a", "second": "b", "third": "c"})
    assert "first is too long" in link.fails("words", {"first": "x" * 9000, "second": "b"})
    assert "cannot be run" in link.fails("words", {"first": "a\0b", "second": "b"})


def test_the_command_has_its_folder_and_variables_and_no_secrets(home):
    home.write("scripts/marker", "")
    home.write(".env", "OTHER_TOKEN=synthetic-token")
    command = python("import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))")
    home.configure(f"[tool where]\ncommand = {command}\ncwd = scripts\nenv.ROOM = 书房")
    folder, env = printed(home.cli("call", "where", env={"API_KEY": "synthetic-key"}).out)
    assert (folder, env["ROOM"]) == (str(home.path / "scripts"), "书房")
    assert not {"OTHER_TOKEN", "API_KEY"} & set(env)


def test_failures_say_what_happened(home, connect):
    link = connect(f"""
        [tool failing]
        command = {python("import sys; print('partial'); sys.exit('no such device')")}
        [tool absent]
        command = no-such-program
        [tool hanging]
        command = sh -c "echo $$; exec sleep 60"
        timeout = 1
    """)
    said = link.fails("failing")
    assert "partial" in said and "no such device" in said and "Exit status 1" in said
    assert "no-such-program" in link.fails("absent")
    pid = int(link.fails("hanging").split()[0])
    wait_for(lambda: not alive(pid), "the command to be ended")


def test_a_tool_named_in_chinese_or_like_a_built_in_gets_a_name_of_its_own(connect):
    link = connect(
        "tools = custom",
        f"[tool 开灯]\ncommand = {show_words('on')}\n[tool 关灯]\ncommand = {show_words('off')}",
        f"[tool read_file]\ncommand = {show_words('mine')}\n[tool unused]\ncommand = true\nenabled = no",
    )
    names = set(link.listed) - {"get_result"}
    assert all(name.isascii() for name in names) and "read_file" not in names
    answers = {link.listed[name]["description"]: printed(link.ok(name)) for name in names}
    assert answers == {"开灯": ["on"], "关灯": ["off"], "read_file": ["mine"]}


def test_a_faulty_section_is_reported_and_left_out(home):
    home.configure("""
        [tool any_program]
        command = {program}
        arg.program = What to run
        [tool unused_argument]
        command = echo
        arg.text = What to say
        [tool undeclared_argument]
        command = echo {text}
        [tool good]
        command = echo fine
    """)
    outcome = home.cli("tools", "--json", ok=None)
    assert [tool["name"] for tool in outcome.json()["tools"] if tool["group"] == "custom"] == ["good"]
    for remark in ("must start with a fixed program", "command has no {text}", "{text} needs arg.text"):
        assert remark in outcome.err
