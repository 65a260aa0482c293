"""Two kinds of hiding: broad in diagnostics, narrow in results, never in names, and always before a cut."""

import contextlib
import hashlib
import json
import sys

import pytest

from support import Cloud, Command, Home, Response, WebServer, fake_server, wait_for
from support.builtin import ROOMY, services
from support.http_mcp import StreamableServer
from support.post import agents, ask, give, outcome, script, send, unread

pytestmark = pytest.mark.e2e


def made_up(seed, length=32):
    return hashlib.sha256(seed.encode()).hexdigest()[:length]


@contextlib.contextmanager
def surroundings(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        things = Cloud(), WebServer(), Home(tmp_path_factory.mktemp("shared"))
        yield [stack.enter_context(contextlib.closing(thing)) for thing in things]


def start(home, cloud, web):
    """A bridge whose upstreams have all had their first start, with the speaker as `.link`."""
    cloud.max_size = None
    bridge = home.start()
    bridge.wait_status(lambda status: all(upstream["state"] != "starting" for upstream in status["upstreams"]))
    bridge.web, bridge.link = web, cloud.wait_link()
    return bridge


def owner_calls(bridge, tool, **arguments):
    return bridge.http("/api/call", {"tool": tool, "arguments": arguments}).text


# ---- Names and data

LONG_NAME = "sequential-thinking-server"
CREDENTIALS = {"API_KEY": made_up("key", 16), "GITHUB_PAT": "ghp_" + made_up("pat", 36)}
FIFTEEN = "congratulations"
# Each of these is also a password, a value in .env or a step of a URL's path.
ORDINARY = f"Call 13912345678 about context7, sunshine, letmein, postgres, v20240101 and {FIFTEEN}."
# Long values in .env that are no credentials.
HARMLESS = {
    "PROJECT": "SmartHomeAssistant",
    "NOTION_PAGE_ID": "1429989f-e8ac-4eff-bc8f-57f56486db54",
    "SSH_KEY": "/home/pi/.ssh/id_ed25519",
    "REPORT": "http://127.0.0.1:9/reports/annual-report-2026",
}


@pytest.fixture(scope="module")
def household(tmp_path_factory):
    with surroundings(tmp_path_factory) as (cloud, web, home):
        values = {"MYSQL_PASSWORD": "123456", "WIFI_PASSWORD": "sunshine", "SHORT_KEY": FIFTEEN, **CREDENTIALS}
        values |= {"ROOM_KEY": "kitchen", "NAS_PASSWORD": "grandmother", "BOT_TOKEN": "copilot", "MODE": "ready"}
        values |= {f"LEVEL_{digit}": digit for digit in "0123456789"} | {"FIRST": "msg_", "SECOND": "task-"}
        home.write(".env", "".join(f"{name}={value}\n" for name, value in (values | HARMLESS).items()))
        schema = {"type": "object", "properties": {"sunshine": {"type": "string", "enum": ["postgres", "123456"]}}}
        tools = [{"name": "postgres_query", "description": ORDINARY, "inputSchema": schema}]
        servers = {name: StreamableServer(web, f"/v20240101/{name}/mcp") for name in ("context7", LONG_NAME)}
        servers[LONG_NAME].tools = ["think"]
        home.configure(
            f"[bridge]\nlist_wait = 20\n{ROOMY}",
            f"[endpoint kitchen]\nurl = {cloud.url()}\nuser = grandmother",
            *(f"[upstream {name}]\nurl = {server.url}" for name, server in servers.items()),
            f"[upstream fake]\ncommand = {fake_server('--tools-file', home.write('tools.json', json.dumps(tools)))}",
            "env.DB_PASSWORD = letmein\nenv.DB = postgresql://me:postgres@127.0.0.1/db\nenv.GH = ${GITHUB_PAT}",
            f"[tool say]\ncommand = {Command(sys.executable, '-Sc', 'import sys; print(sys.argv[1])', '{text}')}",
            "arg.text = What to print",
            f"[agent copilot]\nworker = {script(home, 'worker.py', 'print(open(input()).read())')}\naccept_from = *",
            "[agent boss]\ntools = *\n[agent clerk]",
        )
        bridge = start(home, cloud, web)
        bridge.boss, bridge.clerk = agents(home, "boss", "clerk")
        yield bridge


@pytest.mark.parametrize("name", ["context7_echo", f"{LONG_NAME}_think"])
def test_an_upstream_named_as_a_step_of_its_url_keeps_its_tools_names(household, name):
    assert name in household.link.tools() or name in household.link.ok("find_tools", {"query": name})
    assert name in household.boss.tools()
    assert name in household.http("/api/tools").text
    assert household.http(f"/api/tools/{name}").json()["name"] == name
    assert name in household.home.cli("tools").out
    assert household.link.ok(name, {"text": "hello"}) == "hello"


def test_a_tools_name_description_and_schema_keep_ordinary_words(household):
    for tool in (
        household.boss.tools()["fake_postgres_query"],
        household.http("/api/tools/fake_postgres_query").json(),
    ):
        assert tool["description"] == ORDINARY
        assert tool["inputSchema"]["properties"]["sunshine"]["enum"] == ["postgres", "123456"]


def test_status_and_the_api_keep_every_name_and_state(household):
    for status in (household.home.status(), household.http("/api/status").json()):
        assert [(link["name"], link["user"], link["state"]) for link in status["links"]] == [
            ("kitchen", "grandmother", "ready")
        ]
        upstreams = {upstream["name"]: upstream["state"] for upstream in status["upstreams"]}
        assert upstreams == dict.fromkeys(["context7", LONG_NAME, "fake"], "ready")
        assert {"grandmother", "copilot"} <= set(status["users"])


@pytest.mark.parametrize("place", ["status", "doctor", "log", "/metrics"])
def test_diagnostics_keep_every_name(household, place):
    home = household.home
    if place == "log":
        text = home.log
    else:
        text = household.http(place).text if place.startswith("/") else home.cli(place, ok=None).text
    assert [name for name in ("kitchen", "context7", LONG_NAME) if name not in text] == []


def test_the_record_of_a_call_keeps_who_called_what(household):
    household.link.ok("context7_echo", {"text": "hello"})
    call = household.http("/api/calls").json()[-1]
    assert (call["user"], call["tool"]) == ("grandmother", "context7_echo")
    wait_for(lambda: "grandmother context7_echo" in household.home.log, "the call in the log")
    wait_for(lambda: "grandmother context7_echo" in household.http("/api/log").text, "the call in the API's log")


def test_ids_and_users_are_the_same_at_every_door(household):
    boss, clerk = household.boss, household.clerk
    message, task = send(boss, "clerk", "hello"), give(boss, "clerk", "a chore")
    assert message in household.http("/api/mail?user=clerk").text
    assert task in household.http("/api/tasks").text
    assert ask(clerk, "get_task", task_id=task)["status"] == "pending"
    assert "grandmother" in clerk.ok("agent_list")
    unread(clerk)


@pytest.mark.parametrize("tool", ["fake_echo", "fake_fail", "context7_echo", "say", "url_decode"])
def test_short_passwords_and_ordinary_words_never_alter_a_result(household, tool):
    assert ORDINARY in household.link.call(tool, {"text": ORDINARY}).text
    assert ORDINARY in household.boss.call(tool, {"text": ORDINARY}).text
    assert ORDINARY in owner_calls(household, tool, text=ORDINARY)
    assert ORDINARY in household.home.cli("call", tool, f"text={ORDINARY}", ok=None).text


@pytest.mark.parametrize("name", HARMLESS)
def test_a_long_name_id_path_or_url_from_dotenv_never_alters_a_result(household, name):
    text = f"see {HARMLESS[name]} today"
    household.home.write("workspace/harmless.txt", text)
    assert text in household.link.ok("read_file", {"path": "harmless.txt"})
    assert household.link.ok("fake_echo", {"text": text}) == text


def test_a_file_that_is_read_and_written_back_is_unchanged(household):
    link, file = household.link, household.home.write("workspace/contacts.txt", ORDINARY)
    link.ok("write_file", {"path": "copy.txt", "content": link.ok("read_file", {"path": file.name})})
    assert ORDINARY in file.with_name("copy.txt").read_text()
    assert "13912345678" in link.ok("search_files", {"content": "Call 139"})
    assert "13912345678" in link.ok("regex_test", {"pattern": r"\d{11}", "text": ORDINARY})


def test_notes_and_mail_keep_their_words(household):
    household.link.ok("add_note", {"content": ORDINARY})
    assert ORDINARY in household.link.ok("list_notes")
    send(household.link, "clerk", ORDINARY)
    assert ORDINARY in household.http("/api/mail?user=clerk").text
    assert ORDINARY in unread(household.clerk)


@pytest.mark.parametrize("name", CREDENTIALS)
def test_a_result_loses_a_whole_long_credential_and_nothing_else(household, name):
    credential, part = CREDENTIALS[name], CREDENTIALS[name][:12]
    text = f"before {credential} after {part}."
    household.home.write("workspace/keys.txt", text)
    for said in (
        household.link.ok("fake_echo", {"text": text}),
        household.link.call("fake_fail", {"text": text}).text,
        household.link.ok("read_file", {"path": "keys.txt"}),
        json.dumps(household.boss.call("fake_verbatim", {"result": {"content": [], "structuredContent": {"a": text}}})),
        owner_calls(household, "say", text=text),
    ):
        assert credential not in said
        assert "before " in said and f" after {part}." in said


def test_a_workers_result_is_stored_with_its_words_and_without_credentials(household):
    home, boss = household.home, household.boss
    home.write("report.txt", " ".join([ORDINARY, *CREDENTIALS.values()]))
    result = outcome(boss, give(boss, "copilot", "report.txt"))["result"]
    unread(boss)
    assert ORDINARY in result
    stored = "".join(file.read_text(errors="replace") for file in (home.path / "data").rglob("*") if file.is_file())
    assert [name for name, credential in CREDENTIALS.items() if credential in stored] == []


# ---- Diagnostics

# Ways in which a secret, shown as %s, gets to the bridge: the keys of an upstream whose child prints it and exits.
IN_A_CHILDS_SECTION = {
    "dotenv": "\nenv.GH = ${GITHUB_PAT}",
    "dotenv_unused": "",
    "dotenv_short": "",
    "dotenv_url_user": "\nenv.REMOTE = ${GIT_REMOTE}",
    "dotenv_whole_url": "\nenv.PUSH = ${PUSH}",
    "environment": "\nenv.ACCOUNT = ${FROM_THE_SHELL}",
    "variable_in_word": " --as=me:${LOGIN}",
    "env_key": "\nenv.SERVICE_API_KEY = %s",
    "env_pat": "\nenv.GITLAB_PAT = %s",
    "env_pwd": "\nenv.MYSQL_PWD = %s",
    "env_json": '\nenv.OPENAPI_MCP_HEADERS = {"Authorization": "Bearer %s"}',
    "env_random": "\nenv.BAIDU_AK = %s",
    "env_url": "\nenv.DATABASE = postgresql://me:%s@127.0.0.1/db",
    "bearer_word": ' --header "Authorization: Bearer %s"',
    "bearer_joined": ' "--header=Authorization: Bearer %s"',
    "header_word": " --header X-Api-Key:%s",
    "option": " --api-key %s",
    "option_joined": " --api-key=%s",
    "url_word": " postgresql://me:%s@127.0.0.1/db",
}
# And the keys of a remote one whose server quotes it in a refusal.
IN_A_REMOTE_SECTION = {
    "header": "url = http://{place}\nheader.X-Account = %s",
    "header_bearer": "url = http://{place}\nheader.Authorization = Bearer %s",
    "url_password": "url = http://me:%s@{place}",
    "url_variable": "url = http://{place}?u=${{ACCOUNT}}",
}
SOURCES = [*IN_A_CHILDS_SECTION, *IN_A_REMOTE_SECTION]
SECRETS = {source: "z" + made_up(source, 7 if source in ("dotenv_short", "url_variable") else 17) for source in SOURCES}
SECRETS["dotenv_whole_url"] = "http://127.0.0.1:9/familytopic"  # No part of it looks like a secret.
TELLER = "import sys\nsys.exit('cannot sign in as ' + open(sys.argv[1]).read() + ' today')"


def refusing(secret):
    def answer(request):
        error = {"code": -32000, "message": f"cannot sign in as {secret} today"}
        return (
            {"jsonrpc": "2.0", "id": request.json().get("id"), "error": error} if request.body else Response(status=405)
        )

    return answer


@pytest.fixture(scope="module")
def diagnostics(tmp_path_factory):
    """Everything that a bridge says about upstreams that cannot start, by where it says it."""
    with surroundings(tmp_path_factory) as (cloud, web, home):
        variables = {
            "GITHUB_PAT": "dotenv",
            "SPARE": "dotenv_unused",
            "WIFI": "dotenv_short",
            "ACCOUNT": "url_variable",
            "PUSH": "dotenv_whole_url",
        }
        values = {name: SECRETS[source] for name, source in variables.items()}
        values["GIT_REMOTE"] = f"https://{SECRETS['dotenv_url_user']}@127.0.0.1:9/me/repo.git"
        home.write(".env", "".join(f"{name}={value}\n" for name, value in values.items()))
        home.env = {"FROM_THE_SHELL": SECRETS["environment"], "LOGIN": SECRETS["variable_in_word"]}
        teller, sections = script(home, "teller.py", TELLER), []
        for number, source in enumerate(SOURCES):
            if source in IN_A_CHILDS_SECTION:
                keys = f"command = {teller} {home.write(f'told{number}', SECRETS[source]).name}"
                keys += IN_A_CHILDS_SECTION[source]
            else:
                place = web.route(f"/{number}", refusing(SECRETS[source])).removeprefix("http://")
                keys = IN_A_REMOTE_SECTION[source].format(place=place)
            sections.append(f"[upstream {source}]\n" + keys.replace("%s", SECRETS[source]))
        home.configure("[bridge]\nlist_wait = 20\nretry_min = 60", f"[endpoint main]\nurl = {cloud.url()}", *sections)
        bridge = start(home, cloud, web)
        wait_for(lambda: home.log.count("cannot sign in") >= len(SOURCES), "every failure in the log")
        said = {path: bridge.http(path).text for path in ("/api/status", "/api/upstreams", "/api/log")}
        said["a reply"] = json.dumps([bridge.link.reply(bridge.link.begin_call(f"{name}_any")) for name in SOURCES])
        said |= {verb: home.cli(*verb.split(), ok=None).text for verb in ("status", "status --json", "doctor")}
        bridge.stop()
        said |= {f"{verb}, with no bridge": home.cli(verb, ok=None).text for verb in ("doctor", "tools")}
        yield said | {"the log": home.log, "the console": bridge.output}


def test_every_diagnostic_still_tells_what_each_upstream_said(diagnostics):
    assert [place for place, text in diagnostics.items() if text.count(" today") < len(SOURCES)] == []


@pytest.mark.parametrize("source", SOURCES)
def test_diagnostics_hide_a_value_for_where_it_came_from(diagnostics, source):
    assert [place for place, text in diagnostics.items() if SECRETS[source] in text] == []


def test_the_bridges_own_errors_hide_a_variable_that_stands_in_the_wrong_place(connect, home):
    secrets = {name: "z" + made_up(name, 17) for name in ("ONE", "TWO", "THREE")}
    home.write(".env", "".join(f"{name}={value}\n" for name, value in secrets.items()))
    link = connect(
        "[upstream lost]\ncommand = ${ONE}",
        f"[upstream astray]\ncommand = {fake_server()}\ncwd = ${{TWO}}",
        "[tool lamp]\ncommand = ${THREE}",
    )
    for name in ("lost", "astray"):
        home.bridge.wait_state(name, "failed")
    said = {verb: home.cli(*verb.split(), ok=None).text for verb in ("status", "status --json", "doctor")}
    said["a reply"] = json.dumps([link.reply(link.begin_call(name)) for name in ("lost_any", "astray_any", "lamp")])
    home.bridge.stop()
    said["the log"] = home.log
    assert [(name, place) for name in secrets for place in said if secrets[name] in said[place]] == []


def test_a_value_is_hidden_from_the_moment_it_is_added_and_after_it_is_replaced(connect, home):
    old, new = "z" + made_up("old", 17), "z" + made_up("new", 17)
    home.write(".env", f"ACCOUNT={old}\n")
    link = connect("[bridge]\nlist_wait = 20", f"[upstream fake]\ncommand = {fake_server('--only', 'spew')}")
    home.write(".env", f"ACCOUNT={new}\n")
    home.cli("enable", "web")  # It returns once the files are in force.
    link.ok("fake_spew", {"stream": "stderr", "text": f"from {old} to {new} today"})
    wait_for(lambda: " today" in home.bridge.http("/api/upstreams").text, "the line on stderr")
    said = home.bridge.http("/api/upstreams").text
    assert old not in said and new not in said


# ---- Cuts

LONG = made_up("long", 64)
SHIFTS = (0, 21, 42)


def run_of(count, shift):
    """A text that is all secrets, so that a cut anywhere falls inside one for at least two of the shifts."""
    return "." * shift + LONG * count


def remnants(text):
    pieces = (LONG[start : start + 8] for start in range(len(LONG) - 7))
    return [piece for piece in pieces if piece in text]


@pytest.fixture(scope="module")
def cutter(tmp_path_factory):
    with surroundings(tmp_path_factory) as (cloud, web, home):
        home.write(".env", f"SERVICE_TOKEN={LONG}\n")
        tools = []
        for shift in SHIFTS:
            prose = run_of(100, shift)
            schema = {"type": "object", "properties": {"text": {"type": "string", "description": prose}}}
            tools.append({"name": f"wordy{shift}", "description": prose, "inputSchema": schema})
            home.write(f"workspace/{shift}.txt", run_of(30_000, shift))
        cat = script(home, "cat.py", "import sys\nprint(open(sys.argv[1]).read(), file=getattr(sys, sys.argv[2]))")
        worker = script(home, "worker.py", "print(open(input()).read())")
        home.configure(
            "[bridge]\nlist_wait = 20\nenable = lan, shell",
            services(),
            f"[endpoint main]\nurl = {cloud.url()}",
            f"[upstream fake]\ncommand = {fake_server('--tools-file', home.write('tools.json', json.dumps(tools)))}",
            f"[tool cat]\ncommand = {cat} {{path}} {{stream}}\narg.path = A file\narg.stream = Where to",
            f"[agent codex]\nworker = {worker}\naccept_from = *\n[agent boss]",
        )
        yield start(home, cloud, web)


@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_no_part_of_a_secret_survives_the_cut_of_a_childs_long_line(cutter, stream):
    for shift in SHIFTS:
        for count in (5, 40, 2000):
            cutter.link.ok("fake_spew", {"stream": stream, "text": f"{count} {run_of(count, shift)}"})
    cutter.link.ok("fake_spew", {"stream": stream, "text": f"the end of {stream}"})
    wait_for(lambda: f"the end of {stream}" in cutter.http("/api/upstreams").text, "the last line")
    assert remnants(cutter.http("/api/upstreams").text + cutter.home.log) == []


@pytest.mark.parametrize("way", ["stdout", "stderr", "run_command", "worker"])
def test_no_part_of_a_secret_survives_the_gap_in_a_programs_long_output(cutter, way):
    boss = agents(cutter.home, "boss")[0] if way == "worker" else None
    for shift in SHIFTS:
        path = cutter.home.path / f"workspace/{shift}.txt"
        if boss:
            said = outcome(boss, give(boss, "codex", str(path)))["result"]
        elif way == "run_command":
            said = owner_calls(cutter, "run_command", command=f"cat {path.name}")
        else:
            said = owner_calls(cutter, "cat", path=str(path), stream=way)
        assert "***" in said
        assert remnants(said) == []


def test_no_part_of_a_secret_survives_a_shortened_description(cutter):
    said = {
        "the list": json.dumps(cutter.link.tools()),
        "the search": cutter.link.ok("find_tools", {"query": "wordy21"}),
        "the command": cutter.home.cli("tools").out,
    }
    said |= {path: cutter.http(path).text for path in ("/api/tools", "/api/tools?brief=1", "/api/tools/fake_wordy21")}
    assert "wordy21" in said["the search"]
    assert [place for place, text in said.items() if remnants(text)] == []


@pytest.mark.parametrize(
    "tool", ["read_file", "search_files", "fetch_page", "http_request", "fake_echo", "fake_refuse"]
)
def test_no_part_of_a_secret_survives_the_end_of_a_result_that_is_cut(cutter, tool):
    for shift in SHIFTS:
        url = cutter.web.route(f"/{shift}", f"<p>{run_of(10_000, shift)}</p>")
        arguments = {
            "read_file": {"path": f"{shift}.txt"},
            "search_files": {"content": "." * 20},
            "fetch_page": {"url": url},
            "http_request": {"url": url},
        }.get(tool, {"text": run_of(10_000, shift)})
        for said in (owner_calls(cutter, tool, **arguments), cutter.link.call(tool, arguments).text):
            assert "***" in said
            assert remnants(said) == []
