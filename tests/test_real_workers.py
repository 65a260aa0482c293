"""The real Codex CLI and Claude Code as workers of the bridge, against a scripted model."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support import wait_for
from support.model import KEY, Edit, Fail, Hang, Mcp, Shell, Write, set_up_claude, set_up_codex
from support.post import give, restart, start_speakers

pytestmark = [pytest.mark.netns, pytest.mark.slow]

SET_UP = {"codex": set_up_codex, "claude": set_up_claude}
both = pytest.mark.parametrize("name", SET_UP)


def section(cli, flags="", agent=None, keys=None):
    keys = cli.env_lines if keys is None else keys
    return (
        f"[agent {agent or cli.name}]\nworker = {cli.name} {flags}\ncwd = {cli.project}\naccept_from = hall\n{keys}\n"
    )


def result(hall):
    """The next outcome, as it is read out."""
    text = wait_for(lambda: re.search(r"\]: (.*)", hall.ok("read_messages", {"wait_seconds": 5}), re.S), timeout=60)[1]
    print(text)
    return text


@pytest.fixture
def do(model):
    """do(hall, agent, text, *steps) gives a task for which the model takes these steps, and returns its outcome."""

    def do(hall, agent, text, *steps, **more):
        model.script(*steps)
        give(hall, agent, text, **more)
        return result(hall)

    return do


@both
def test_a_spoken_task_changes_a_file_and_begins_a_conversation(home, cloud, model, do, name):
    cli = SET_UP[name](home, model)
    (hall,) = start_speakers(home, cloud, "hall", config=section(cli))
    note = cli.project / "note.txt"

    model.script(Write(note, "one\n"), Edit(note, "one", "two"), Hang(), "\x1b[32m写好了\x1b[0m")
    give(hall, name, "写一张便条")
    progress = r"\nRunning for .+\. Latest step: [Ee]dit note\.txt$"
    wait_for(lambda: note.exists() and note.read_text() == "two\n" and re.search(progress, hall.ok("get_task")))
    model.release()
    assert result(hall) == "completed: 写好了"

    hall.ping()  # The receipt is in, so that outcome is not read out again.
    home.bridge.stop()
    (hall,) = restart(home, cloud, hall)
    assert do(hall, name, "再改一下", Edit(note, "two", "three"), "改好了") == "completed: 改好了"
    assert note.read_text() == "three\n"
    assert re.search("写一张便条.*写好了.*再改一下", model.conversation)

    assert do(hall, name, "另一件事", "好的", fresh=True) == "completed: 好的"
    assert "便条" not in model.conversation

    shutil.rmtree(home.cwd / {"codex": ".codex/sessions", "claude": ".claude/projects"}[name])
    told = do(hall, name, "接着做", "做完了")
    assert told == "completed: (The earlier conversation is gone, so this began a new one.)\n做完了"
    assert ("接着做" in model.conversation, "另一件事" in model.conversation) == (True, False)


@both
def test_what_was_not_done_is_a_failure_with_its_cause(home, cloud, model, do, name):
    cli = SET_UP[name](home, model)
    (hall,) = start_speakers(home, cloud, "hall", config=section(cli) + section(cli, agent="keyless", keys=""))

    told = do(hall, name, "anything", Fail(400, "the model is out of order"))
    assert re.fullmatch(r"failed: [^{}]*the model is out of order[^{}]*", told)

    told = do(hall, "keyless", "anything", Fail(401, "Missing bearer"))
    assert re.fullmatch(r"failed: [^{}]* It needs a login or a valid key: run doctor\.", told)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for target in (home.path / "outside.txt", Path(folder, "temporary.txt")):
            told = do(hall, name, "write there", Write(target, "x"), "Done")
            assert re.fullmatch(r"failed: Permission was denied for: .*\nDone", told)
            assert not target.exists()


@both
def test_a_command_that_was_not_allowed_to_write_is_a_failure(home, cloud, model, do, name):
    """Codex prints no event for most commands that its sandbox stops."""
    cli = SET_UP[name](home, model)
    (hall,) = start_speakers(home, cloud, "hall", config=section(cli))
    target = home.path / "outside.txt"
    told = do(hall, name, "write there", Shell(f"touch {target}"), "Done")
    assert not target.exists()
    assert told.startswith("failed: Permission was denied for: ")
    assert home.run(["git", "init", cli.project]).code == 0
    told = do(hall, name, "把刚才的修改提交了", Shell("git add ."), "Done")
    assert re.fullmatch(r"failed: Permission was denied for: \w+ git add \.+\nDone", told)
    assert do(hall, name, "write here", Shell("touch here"), "Done") == "completed: Done"


@pytest.mark.parametrize(
    ("name", "flags"),
    [("codex", "--add-dir .git"), ("claude", '--allowedTools "Bash(git add *)" "Bash(git commit *)"')],
    ids=list(SET_UP),
)
def test_with_the_owners_flags_a_follow_up_commits(home, cloud, model, do, name, flags):
    cli = SET_UP[name](home, model)
    (home.cwd / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    assert home.run(["git", "init", cli.project]).code == 0
    (hall,) = start_speakers(home, cloud, "hall", config=section(cli, flags))
    assert do(hall, name, "写一张便条", Write(cli.project / "note.txt", "one\n"), "写好了") == "completed: 写好了"
    steps = Shell("git add note.txt"), Shell("git commit -m 便条"), "提交了"
    assert do(hall, name, "把刚才的修改提交了", *steps) == "completed: 提交了"
    assert "写一张便条" in model.conversation
    assert home.run(["git", "-C", cli.project, "log", "--format=%s"]).out == "便条\n"


def test_the_owners_flags_take_the_place_of_ours(home, cloud, model, do):
    codex, claude = set_up_codex(home, model), set_up_claude(home, model)
    settings = home.cwd / ".codex/config.toml"
    settings.write_text(settings.read_text().replace("gpt-5.5", "another"))
    config = section(codex, "-s read-only -m gpt-5.5 --json") + section(claude, "--permission-mode manual --model mine")
    (hall,) = start_speakers(home, cloud, "hall", config=config)
    note = codex.project / "note.txt"
    for name, chosen in ("codex", "gpt-5.5"), ("claude", "mine"):
        assert do(hall, name, "look", "Seen") == "completed: Seen"
        assert do(hall, name, "write", Write(note, "x"), "Done").startswith("failed: Permission was denied for: ")
        assert (model.asked[-1]["model"], note.exists()) == (chosen, False)


def test_codex_calls_the_message_tools_without_an_approval(home, cloud, model, do):
    command, *args = map(str, [*home.command, "mcp", "--as", "codex"])
    server = f"[mcp_servers.xiaozhi]\ncommand = {json.dumps(command)}\nargs = {json.dumps(args)}\nrequired = true\n"
    (hall,) = start_speakers(home, cloud, "hall", config=section(set_up_codex(home, model, server)))
    calls = {
        "read_messages": {},
        "get_task": {},
        "reply_task": {"status": "running", "message": "halfway"},
        "send_message": {"to": "hall", "content": "快好了"},
    }
    model.script(*(Mcp("xiaozhi", tool, arguments) for tool, arguments in calls.items()), Hang(), "好了")
    key = give(hall, "codex", "tell me how it goes")
    assert result(hall) == "快好了"
    wait_for(lambda: hall.ok("get_task").endswith("Latest step: call send_message\nResult: halfway"))
    model.release()
    assert result(hall) == "completed: 好了"
    assert key in model.results[1]


def findings(home, env=None):
    """The fault that `doctor` finds with each worker."""
    text = home.cli("doctor", ok=None, env=env, timeout=120).out
    print(text)
    return dict(re.findall(r"^FAULT \[agent (\w+)\] worker: (.*)", text, re.M))


@both
def test_doctor_tries_a_worker_as_it_will_run(home, model, name):
    cli = SET_UP[name](home, model)
    (key,) = cli.env
    home.configure(section(cli, agent="fine"))
    home.cli("doctor")

    old = {"codex": "exec -", "claude": "-p"}[name]
    home.configure(section(cli, agent="keyless", keys=""), section(cli, old, agent="old"))
    said = findings(home, cli.env)  # The owner's shell has the key, but a worker does not inherit it.
    assert f"Add the line `env.{key} = ${{{key}}}`" in said["keyless"]
    assert f"`{name} {old}` is the old recipe" in said["old"]
    assert said["old"].endswith(f"worker = {name}")

    (home.cwd / "bin" / name).unlink()
    home.configure(section(cli))
    assert findings(home)[name].startswith(f"{name} cannot be run.")


def test_doctor_knows_which_key_codex_reads(home, model):
    codex = set_up_codex(home, model)
    home.configure(section(codex, keys="env.OPENAI_API_KEY = ${OPENAI_API_KEY}"))
    assert "`env.CODEX_API_KEY = ${OPENAI_API_KEY}`" in findings(home, {"OPENAI_API_KEY": KEY})["codex"]

    set_up_codex(home, model, 'model_providers.mock.env_key = "MY_KEY"\n')
    home.configure(section(codex))
    assert findings(home)["codex"].endswith("Add the line `env.MY_KEY = ${MY_KEY}`")
    home.configure(section(codex, keys=f"env.MY_KEY = {KEY}"))
    home.cli("doctor")
