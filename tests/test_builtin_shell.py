"""The shell group: how it is enabled, and what its children may see and do."""

import json
import re

import pytest

from support import PANEL_TOKEN, alive, need, wait_for
from support.builtin import is_chinese, services, speaking

pytestmark = pytest.mark.e2e
SHELL = {"run_command", "run_python", "run_c", "run_bash", "get_code_env"}
INHERITED = {
    "OPENAI_API_KEY": "inherited-api-key",
    "DB_PASSWORD": "inherited-password",
    "DATABASE_URL": "postgres://me:password-in-url@127.0.0.1/db",
    "NAMED_IN_CONFIG": "meant-for-another-child",
}
TOOL = "[tool other]\ncommand = true\nenv.API_TOKEN = ${NAMED_IN_CONFIG}"


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    options = {"env": INHERITED | {"EDITOR": "ed"}, "dotenv": "HA_TOKEN=token-in-dotenv\nPLAIN=plain-in-dotenv\n"}
    with speaking(tmp_path_factory.mktemp("shell"), "enable = shell", TOOL, **options) as speaker:
        yield speaker


def test_shell_is_off_until_enabled_for_one_endpoint_or_for_all(home, cloud):
    home.configure(services(), *(f"[endpoint {name}]\nurl = {cloud.url(name)}" for name in "ab"))
    home.start(wait=False)

    def offered(name):
        return SHELL & set(wait_for(lambda: [link for link in cloud.links_of(name) if link.listed])[-1].listed)

    assert offered("a") == offered("b") == set()
    link = cloud.wait_link("a")
    reply = link.reply(link.begin_call("run_command", {"command": "touch ran"}))
    assert "error" in reply or reply["result"]["isError"]
    assert not list(home.path.rglob("ran"))

    assert "run any command" in home.cli("enable", "shell", "--endpoint", "a").out
    wait_for(lambda: offered("a") == SHELL, "a to get the shell")
    assert offered("b") == set()
    home.cli("enable", "shell")
    wait_for(lambda: offered("b") == SHELL, "b to get the shell")
    assert cloud.wait_link("b").ok("run_command", {"command": "echo hi"}) == "hi\nExit status 0."


@pytest.mark.parametrize(("group", "word"), [("shell", "任意命令"), ("lan", "网")])
def test_enable_says_in_chinese_what_it_allows(home, group, word):
    home.configure("[bridge]\nlanguage = zh", services())
    text = home.cli("enable", group).out
    assert is_chinese(text) and word in text


def test_a_command_runs_in_the_workspace_and_reports_both_streams_and_its_status(speaker):
    text = speaker.fails("run_command", command="pwd; echo 错 >&2; exit 3")
    assert text == f"{speaker.workspace}\n[stderr]\n错\nExit status 3."


def test_a_command_that_reads_stdin_gets_its_end(speaker):
    assert speaker.ok("run_command", command="cat") == "Exit status 0."


def test_python(speaker):
    assert speaker.ok("run_python", code="print('你好', 6 * 7)") == "你好 42\nExit status 0."
    assert re.search(r"ZeroDivisionError.*\nExit status 1", speaker.fails("run_python", code="1/0"))


def test_bash(speaker):
    need("bash")
    assert speaker.ok("run_bash", command="a=(x y)\necho ${a[1]} {1..3}") == "y 1 2 3\nExit status 0."


def test_c(speaker):
    need("cc")
    code = '#include <math.h>\n#include <stdio.h>\nint main(int n, char **v) { printf("%g", sqrt(n + 8)); return 4; }'
    assert speaker.fails("run_c", code=code) == "3\nExit status 4."
    assert "error" in speaker.fails("run_c", code="not C")
    assert "Timed out" in speaker.fails("run_c", code="int main() { for (;;); }", timeout=0.2)
    assert re.search("SIGABRT|signal 6", speaker.fails("run_c", code="#include <stdlib.h>\nint main() { abort(); }"))
    assert re.search(r"(?m)^C: /", speaker.ok("get_code_env"))


def test_a_missing_compiler_or_bash_is_named(tmp_path):
    with speaking(tmp_path, "enable = shell", env={"PATH": tmp_path}) as speaker:
        assert "No C compiler" in speaker.fails("run_c", code="int main() {}")
        assert "Bash is not installed" in speaker.fails("run_bash", command="true")
        assert "Bash: not installed\nC: not installed" in speaker.ok("get_code_env")
        assert speaker.ok("run_python", code="print(1)").startswith("1\n")


def test_a_timeout_kills_the_whole_tree_and_keeps_the_output(speaker):
    command = "trap '' TERM; sleep 100 & echo $!; (setsid sleep 100 & echo $!); echo $$; sleep 100"
    *pids, verdict = speaker.fails("run_command", command=command, timeout=2).splitlines()
    assert len(pids) == 3 and "Timed out" in verdict
    wait_for(lambda: not any(alive(int(pid)) for pid in pids), "the tree to die")


def test_a_background_process_does_not_hold_the_answer(speaker):
    assert speaker.ok("run_command", command="sleep 30 & echo started", timeout=120).startswith("started")


@pytest.mark.parametrize("command", ["yes", "yes >&2", "cat /dev/zero"])
def test_endless_output_is_stopped(speaker, command):
    result = speaker.strain("run_command", command=command, timeout=120)
    assert result.is_error and "Printed too much" in result.text and len(result.text) < 70_000


def test_long_output_keeps_both_ends_and_says_what_is_missing(speaker):
    text = speaker.ok("run_command", command="seq 200000")
    assert text.startswith("1\n2\n") and text.endswith("\n200000\nExit status 0.") and "bytes left out" in text


def test_children_inherit_no_secret(speaker):
    speaker.ok("run_python", code="import json, os; json.dump(dict(os.environ), open('env.json', 'w'))")
    speaker.ok("run_command", command="env > env.txt")
    assert json.loads((speaker.workspace / "env.json").read_text())["EDITOR"] == "ed"
    for name in ("env.json", "env.txt"):
        text = (speaker.workspace / name).read_text()
        secrets = [*INHERITED.values(), "in-dotenv", PANEL_TOKEN, speaker.cloud.token()]
        assert [secret for secret in secrets if secret in text] == []


def test_secrets_are_struck_out_of_results(speaker):
    secrets = [speaker.cloud.token(), PANEL_TOKEN, "token-in-dotenv", INHERITED["NAMED_IN_CONFIG"]]
    (speaker.workspace / "pasted").write_text("\n".join(secrets))
    for text in (
        speaker.ok("run_command", command="cat ../bridge.ini ../.env"),
        speaker.fails("run_command", command="cat pasted >&2; false"),
        speaker.ok("read_file", path="pasted"),
    ):
        assert "***" in text
        assert [secret for secret in secrets if secret in text] == []


def test_a_secret_that_a_result_cuts_short_is_still_struck_out(speaker):
    (speaker.workspace / "pasted").write_text(speaker.cloud.url())
    assert speaker.cloud.token()[40:120] not in speaker.ok("search_files", content="ws://", pattern="pasted")


def test_commands_and_python_on_windows(windows_home):
    windows_home.configure("[bridge]\nlanguage = en\nenable = shell", services())

    def call(tool, **arguments):
        return windows_home.cli("call", tool, json.dumps(arguments), ok=None).text.replace("\r", "")

    assert re.match(r"hi\s+Exit status 3", call("run_command", command="echo hi& exit 3"))
    assert call("run_python", code="print('你好')").startswith("你好\n")
    assert "Timed out" in call("run_python", code="while True: pass", timeout=1)
