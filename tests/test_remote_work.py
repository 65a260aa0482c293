"""`work URL`: a laptop that runs an agent's tasks for a bridge elsewhere."""

import contextlib
import json
import os
import re
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler

import psutil
import pytest

from support import Command, Response, alive, free_port, need, stays, wait_for, windows_path
from support.home import CRASH, PANEL_TOKEN
from support.model import KEY, Write, set_up_codex
from support.post import agents, ask, give, heard, outcome, restart, script, start_speakers, unread
from support.web import LoopbackServer, fetch

TOKEN, OTHER_TOKEN = "codex-token-for-the-tests", "claude-token-for-the-tests"
LEASE = 2.5
SHORT_LEASE = "[bridge]\nping_interval = 0.5\nping_timeout = 1"
QUICK_RETRIES = "[bridge]\nretry_min = 0.05\nretry_max = 0.2"
EITHER_SIGNAL = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])

# Runs the task's text as Python, after noting that it has started.
WORKER = """
import os, subprocess, sys, time
HERE = os.path.dirname(__file__)
def until(name):
    while not os.path.exists(os.path.join(HERE, name)):
        time.sleep(0.02)
with open(os.path.join(HERE, "started"), "a") as file:
    print(os.environ["XIAOZHI_TASK_ID"], os.getpid(), file=file)
exec(sys.stdin.buffer.read().decode())
"""
HELD = "until('go'); print('done')"
HANG = "print(subprocess.Popen(['sleep', '600']).pid, flush=True); until('never')"


class Pair:
    """A bridge with the speaker hall, and a laptop that works for its agent codex."""

    def __init__(self, home, cloud, laptop):
        self.home, self.cloud, self.laptop = home, cloud, laptop
        self.port, self.workers = free_port(), []
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.stand_in = script(laptop, "worker.py", WORKER)
        laptop.configure(QUICK_RETRIES)

    def start(self, settings="", keys=""):
        config = f"""
[agent codex]
token = {TOKEN}
accept_from = hall, boss
{keys}
[agent claude]
token = {OTHER_TOKEN}
[panel]
listen = 127.0.0.1:{self.port}
token = {PANEL_TOKEN}
{settings}"""
        (self.hall,) = start_speakers(self.home, self.cloud, "hall", config=config, expect=["boss", "stranger"])
        return self.hall

    def work(self, *options, url=None, env=None, wait=True):
        command = [*self.laptop.command, "work", url or self.url, *(options or ("--worker", self.stand_in))]
        self.workers.append(self.laptop.spawn(command, env={"XIAOZHI_AGENT_TOKEN": TOKEN} | (env or {})))
        if wait:
            self.workers[-1].wait_output(r": runs ")
        return self.workers[-1]

    def refusal(self, url, *options, token=TOKEN):
        options = options or ("--worker", self.stand_in)
        error = self.laptop.cli("work", url, *options, env={"XIAOZHI_AGENT_TOKEN": token}, ok=False, timeout=10).text
        assert len(error.splitlines()) == 1 and "-token-" not in error, error
        return error

    @property
    def runs(self):
        """(task, pid) for each time that the stand-in has started."""
        file = self.laptop.path / "started"
        return re.findall(r"(\S+) (\d+)\n", file.read_text()) if file.exists() else []

    @property
    def started(self):
        return [key for key, _ in self.runs]

    def begin(self, text, creator=None):
        """Give a task, and return its id and its pid once it runs."""
        key = give(creator or self.hall, "codex", text)
        return key, int(wait_for(lambda: dict(self.runs).get(key), "the task to start"))

    def news(self, count=1):
        """The next messages that the speaker hears."""
        found = []
        wait_for(lambda: found.extend(heard(self.hall, wait_seconds=2)) or len(found) >= count, f"{count} messages")
        return [text for _, text in found]

    def step(self, pattern):
        return wait_for(lambda: re.search(f"Latest step: ({pattern})", self.hall.ok("get_task")), "the step")[1]

    def is_connected(self):
        (line,) = re.findall(r".*\[agent codex\] worker.*", self.home.cli("doctor", ok=None).out)
        return "None is connected" not in line

    def close(self):
        for worker in self.workers:
            worker.popen.send_signal(signal.SIGCONT)
            worker.close()
            assert not CRASH.search(worker.output) and TOKEN not in worker.output, worker.output
        assert not self.home.bridge or TOKEN not in self.home.bridge.output


class Wifi(LoopbackServer):
    """The way to the bridge. It can be down, and can lose the first reply that matters to one kind of request."""

    def __init__(self, port):
        self.asked, self.lost = [], []
        self.up = threading.Event()  # While it is clear, all that is sent is swallowed. Its return resets those.
        self.up.set()
        self.loses = lambda ask, reply: False
        wifi = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                ask = json.loads(body)["params"]["ask"]
                wifi.asked.append(ask)
                if wifi.up.is_set():
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as bridge:
                        head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
                        bridge.sendall(f"{self.requestline}\r\n{head}\r\n".encode() + body)
                        reply = b"".join(iter(lambda: bridge.recv(65536), b""))
                        if not wifi.lost and wifi.loses(ask, reply):
                            wifi.lost.append(ask)
                        elif wifi.up.is_set():
                            self.wfile.write(reply)
                wifi.up.wait()

        super().__init__(Handler)
        self.address = f"http://127.0.0.1:{self.port}/mcp"

    def close(self):
        self.up.set()
        super().close()


@pytest.fixture
def pair(home, cloud, make_home, own):
    return own(Pair(home, cloud, make_home()))


@pytest.fixture
def wifi(pair, own):
    return own(Wifi(pair.port))


# The work


def test_a_speakers_task_runs_on_the_laptop_in_its_folder(pair):
    hall, project = pair.start(), pair.laptop.cwd / "我的 project"
    project.mkdir()
    worker = pair.work("--worker", pair.stand_in, "--cwd", project.name)
    assert f"in {project}, for hall, boss" in worker.output
    wait_for(pair.is_connected)
    said = hall.ok("create_task", {"to": "codex", "message": "open('note', 'w').close(); print('写好了')"})
    assert re.fullmatch(r"Gave task-\w+ to codex\.", said)
    assert heard(hall, wait_seconds=5) == [("codex", "completed: 写好了")]  # Sooner than a wait would run out.
    assert os.listdir(project) == ["note"]
    assert worker.stop() == 0


def test_whatever_the_program_does_its_outcome_arrives(pair):
    pair.start()
    pair.work(url=pair.url.removesuffix("mcp"))
    (boss,) = agents(pair.home, "boss")
    exact = ["null", "0", '"quoted"', '{"a": 1}', "one\n  two"]
    odd = ["sys.exit('it broke')", "pass", r"os.write(1, b'caf\xff\0')", "print('start' + '好' * 500_000 + 'end')"]
    keys = [give(boss, "codex", text) for text in [*odd, *(f"print({text!r})" for text in exact)]]
    failed, silent, binary, flood, *rest = (outcome(boss, key) for key in keys)
    assert (failed["status"], "it broke" in failed["result"]) == ("failed", True)
    assert [task["status"] for task in (silent, binary, flood)] == ["completed"] * 3
    assert (binary["result"][:3], flood["result"][:5], flood["result"][-3:]) == ("caf", "start", "end")
    assert [task["result"] for task in rest] == exact


def test_the_bridges_timeout_holds_on_the_laptop(pair):
    pair.start(keys="timeout = 1")
    pair.work()
    _, pid = pair.begin(HANG)
    assert pair.news()[0].startswith("failed: Timed out")
    assert not alive(pid)


def test_a_speaker_sees_the_progress_and_cancelling_kills_the_work(pair):
    hall = pair.start()
    pair.work()
    key, pid = pair.begin("print('reading', flush=True); until('go'); " + HANG)
    pair.step("reading")
    assert "Running for" in hall.ok("get_task")
    pair.laptop.write("go", "")
    family = pid, int(pair.step(r"\d+"))
    hall.ok("reply_task", {"status": "cancelled"})
    wait_for(lambda: not any(map(alive, family)), "the work's end", timeout=5)
    give(hall, "codex", "print('next')")
    assert pair.news() == ["completed: next"]
    assert " cancelled " in hall.ok("get_task", {"task_id": key})


def test_a_message_to_the_busy_worker_is_its_next_turn(pair):
    hall = pair.start()
    pair.work()
    (boss,) = agents(pair.home, "boss")
    pair.begin(HELD)
    queued = give(boss, "codex", "pass")
    assert "next turn" in hall.ok("send_message", {"to": "codex", "content": "print('also this')"})
    pair.laptop.write("go", "")
    assert pair.news(2) == ["completed: done", "completed: also this"]
    outcome(boss, queued)
    assert pair.started[2:] == [queued]


def test_two_workers_on_one_token_run_each_task_once(pair):
    pair.start()
    workers = [pair.work(), pair.work()]
    (boss,) = agents(pair.home, "boss")
    keys = [give(boss, "codex", f"os.mkdir('busy'); print({number}); os.rmdir('busy')") for number in range(12)]
    assert [outcome(boss, key)["result"] for key in keys] == [str(number) for number in range(12)]
    assert (pair.started, len(unread(boss, limit=50))) == (keys, 12)
    assert workers[0].stop() == 0
    assert outcome(boss, give(boss, "codex", "print('alone')"))["result"] == "alone"


def test_a_second_worker_that_comes_and_goes_leaves_the_first_ones_task_alone(pair):
    pair.start()
    pair.work()
    key, _ = pair.begin(HELD)
    assert pair.work().stop() == 0
    pair.laptop.write("go", "")
    assert (pair.news(), pair.started) == (["completed: done"], [key])


def test_an_idle_pair_writes_nothing_and_hardly_runs(pair, wifi):
    def files():
        paths = (path for home in (pair.home, pair.laptop) for path in home.path.rglob("*"))
        return {path: path.stat().st_mtime_ns for path in paths}

    def cpu():
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in (pair.home.bridge, worker))

    hall = pair.start("[bridge]\nping_interval = 2")  # Ten times the usual pace.
    worker = pair.work(url=wifi.address)
    give(hall, "codex", "pass")
    pair.news()
    wifi.asked.clear()
    wait_for(lambda: "claim" in wifi.asked and wifi.asked.count("wait") > 1, "a whole wait")
    before, spent, asked = files(), cpu(), len(wifi.asked)
    stays(lambda: files() == before, 2.5, "an untouched disk")
    assert cpu() - spent < 0.15
    assert 2 <= len(wifi.asked) - asked <= 6


@pytest.mark.slow
@pytest.mark.netns
def test_the_real_codex_changes_a_file_and_a_follow_up_sees_the_first_turn(pair, model):
    codex, hall = set_up_codex(pair.laptop, model), pair.start()
    worker = pair.work("--cwd", codex.project, env=codex.env)
    model.script(Write("note.txt", "one\n"), "写好了")
    give(hall, "codex", "写一张便条")
    assert pair.news() == ["completed: 写好了"]
    assert (codex.project / "note.txt").read_text() == "one\n"
    assert model.requests[-1].headers["Authorization"] == f"Bearer {KEY}"

    assert worker.stop() == 0
    pair.work("--cwd", codex.project, env=codex.env)
    model.script("提交了")
    give(hall, "codex", "把刚才的修改提交了")
    assert pair.news() == ["completed: 提交了"]
    assert all(words in model.conversation for words in ("写一张便条", "写好了", "把刚才的修改提交了"))
    assert KEY not in worker.output and "no login" not in worker.output
    assert TOKEN not in model.conversation


def test_work_runs_on_windows(home, cloud, windows_home, own):
    def is_working():  # Windows pids mean nothing to Linux.
        return any(stand_in[-1] in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))

    pair = own(Pair(home, cloud, windows_home))
    hall, project = pair.start(), windows_home.cwd / "my project"
    project.mkdir()
    stand_in = Command(windows_path(need("windows-python")), "-S", windows_path(pair.stand_in[-1]))
    pair.work("--worker", stand_in, "--cwd", windows_path(project))
    pair.begin("until('never')")
    assert is_working()
    hall.ok("reply_task", {"status": "cancelled"})
    give(hall, "codex", "print('好', os.name, os.path.basename(os.getcwd()), os.getenv('XIAOZHI_AGENT_TOKEN'))")
    assert pair.news() == ["completed: 好 nt my project None"]
    wait_for(lambda: not is_working(), "the cancelled work's end")


# Who may do what


@pytest.mark.parametrize("source", ["environment", ".env"])
def test_the_token_reaches_neither_the_program_nor_a_listener(pair, source):
    hall = pair.start()
    pair.laptop.write(".env" if source == ".env" else "copy", f"XIAOZHI_AGENT_TOKEN={TOKEN}\n")
    pair.work(env={"XIAOZHI_AGENT_TOKEN": None} if source == ".env" else None)
    give(hall, "codex", "open('seen', 'w').write(repr((dict(os.environ), sys.argv)))")
    assert pair.news() == ["completed"]
    assert TOKEN not in (pair.laptop.cwd / "seen").read_text()

    pair.begin(f"print(open(HERE + '/{'.env' if source == '.env' else 'copy'}').read(), flush=True); until('go')")
    shown = [pair.step("XIAOZHI.*")]
    pair.laptop.write("go", "")
    shown += pair.news()
    assert all("XIAOZHI_AGENT_TOKEN" in text and TOKEN not in text for text in shown), shown
    assert not [file for file in (pair.home.path / "data/post").rglob("*.json") if TOKEN in file.read_text()]


def test_a_wrong_token_program_or_folder_is_refused_at_once(pair):
    hall = pair.start()
    key = give(hall, "codex", "pass")
    for token in ("wrong-token-for-the-tests", PANEL_TOKEN):
        assert "needs the token of an [agent]" in pair.refusal(pair.url, token=token)
    assert "no-such-program cannot be run" in pair.refusal(pair.url, "--worker", "no-such-program --flag")
    assert "nowhere does not exist" in pair.refusal(pair.url, "--worker", pair.stand_in, "--cwd", "nowhere")
    assert " pending " in hall.ok("get_task", {"task_id": key})


def test_a_url_that_is_not_the_bridges_is_refused_at_once_and_blamed(pair, web):
    pair.start()
    page = web.route("/page", Response("<html>Router login</html>", headers={"Content-Type": "text/html"}))
    for url in (pair.url.replace("/mcp", "/mpc"), web.url("/missing"), page):
        error = pair.refusal(url)
        assert "URL" in error and "/mcp" in error, error


def test_accept_from_is_the_bridges_and_not_the_laptops(pair):
    pair.start()
    pair.laptop.add_config("[agent codex]\naccept_from = *")
    pair.work()
    boss, stranger = agents(pair.home, "boss", "stranger")
    outcome(boss, first := give(boss, "codex", "pass"))
    refused = ask(stranger, "create_task", to="codex", message="pass")
    assert "accept_from" in refused["note"]
    outcome(boss, last := give(boss, "codex", "pass"))
    assert pair.started == [first, last]
    assert ask(stranger, "get_task", task_id=refused["task_id"])["status"] == "pending"


def test_one_agents_token_reaches_no_other_agents_tasks(pair):
    def request(token, ask, **more):
        body = {"jsonrpc": "2.0", "id": 1, "method": "xiaozhi/work", "params": {"worker": "same", "ask": ask, **more}}
        return fetch(pair.url, body, headers={"Authorization": f"Bearer {token}"}).json()["result"]

    hall = pair.start()
    key = give(hall, "codex", "for codex")
    assert request(OTHER_TOKEN, "claim", agent="codex")["task"] is None
    assert request(TOKEN, "claim")["task"]["task_id"] == key
    assert request(OTHER_TOKEN, "claim", agent="codex")["task"] is None
    assert request(OTHER_TOKEN, "hold", task_id=key, step="forged")["stop"]
    request(OTHER_TOKEN, "end", task_id=key, status="completed", text="forged", agent="codex")
    shown = hall.ok("get_task")
    assert " running " in shown and "forged" not in shown


# Being there


def test_an_absent_bridge_is_waited_for(pair):
    worker = pair.work(wait=False)
    worker.wait_output("the bridge: .*refused")
    stays(lambda: worker.running and len(worker.output.splitlines()) == 1, 0.5)
    give(pair.start(), "codex", "print('at last')")
    assert pair.news() == ["completed: at last"]


def test_a_task_with_no_worker_says_so_and_runs_when_one_comes(pair):
    hall = pair.start()
    assert "No worker of codex is connected" in hall.ok("create_task", {"to": "codex", "message": "print('later')"})
    assert "No worker of codex is connected" in hall.ok("get_task")
    assert not pair.is_connected()
    pair.work()
    assert pair.news() == ["completed: later"]
    assert pair.is_connected()


def test_a_worker_that_could_not_start_is_not_called_connected(pair):
    hall = pair.start()
    pair.refusal(pair.url, "--worker", "no-such-program")
    assert "No worker of codex is connected" in hall.ok("create_task", {"to": "codex", "message": "pass"})


def test_a_worker_that_has_quit_is_soon_not_called_connected(pair):
    pair.start()
    first, second = pair.work(), pair.work()
    wait_for(pair.is_connected)
    assert (first.stop(), pair.is_connected()) == (0, True)
    assert second.stop() == 0
    wait_for(lambda: not pair.is_connected(), "doctor to miss it", timeout=8)


# Sleep, and a bad network


@pytest.fixture(params=["frozen", "offline"])
def sleeper(request, pair):
    """A connected worker with a short lease. `with sleeper():` puts it to sleep."""
    pair.start(SHORT_LEASE)
    wifi = request.getfixturevalue("wifi") if request.param == "offline" else None
    worker = pair.work(url=wifi and wifi.address)
    wait_for(pair.is_connected)

    @contextlib.contextmanager
    def asleep():
        wifi.up.clear() if wifi else worker.popen.send_signal(signal.SIGSTOP)
        yield
        wifi.up.set() if wifi else worker.popen.send_signal(signal.SIGCONT)

    return asleep


def test_a_task_waits_for_a_laptop_that_fell_asleep_while_idle(pair, sleeper):
    with sleeper():
        wait_for(lambda: not pair.is_connected(), "it to be missed")
        key = give(pair.hall, "codex", "print('awake')")
        assert "No worker of codex is connected" in pair.hall.ok("get_task")
    assert (pair.news(), pair.started) == (["completed: awake"], [key])


def test_a_task_does_not_go_to_a_laptop_that_fell_asleep_while_it_waited(pair, wifi):
    hall = pair.start("[bridge]\nping_interval = 2\nping_timeout = 1")
    worker = pair.work(url=wifi.address)
    wait_for(lambda: "wait" in wifi.asked)
    worker.popen.send_signal(signal.SIGSTOP)
    key = give(hall, "codex", "print('awake')")
    stays(lambda: " pending " in hall.ok("get_task"), 1)
    worker.popen.send_signal(signal.SIGCONT)
    assert (pair.news(), pair.started) == (["completed: awake"], [key])


def test_work_outlasts_a_nap_and_its_lease(pair, sleeper):
    key, pid = pair.begin(HELD)
    with sleeper():
        stays(lambda: alive(pid), 0.5)
    stays(lambda: " running " in pair.hall.ok("get_task"), LEASE)
    pair.laptop.write("go", "")
    assert (pair.news(), pair.started) == (["completed: done"], [key])


def test_a_vanished_workers_task_fails_and_is_ended_when_it_is_back(pair, sleeper):
    key, pid = pair.begin(HANG)
    with sleeper():
        assert re.match("failed: Its worker vanished.*not run again", pair.news()[0])
        queued = give(pair.hall, "codex", "print('next')")
    assert (pair.news(), pair.started) == (["completed: next"], [key, queued])
    assert not alive(pid)


@pytest.mark.parametrize("sleeper", ["offline"], indirect=True)
def test_what_a_vanished_worker_finished_is_mailed_late(pair, sleeper):
    key, pid = pair.begin(HELD)
    with sleeper():
        assert "vanished" in pair.news()[0]
        pair.laptop.write("go", "")
        wait_for(lambda: not alive(pid), "the work's end")
    assert pair.news() == ["Its worker is back, and reports: completed. done"]
    assert (" failed " in pair.hall.ok("get_task", {"task_id": key}), pair.started) == (True, [key])


@pytest.mark.parametrize("kind", ["hello", "wait", "claim", "hold", "end"])
def test_a_lost_reply_loses_no_task_and_repeats_none(pair, wifi, kind):
    hall = pair.start("[bridge]\nping_interval = 0.5")
    wifi.loses = lambda ask, reply: ask == kind and (ask != "claim" or b"task-" in reply)
    pair.work(url=wifi.address)
    wait_for(lambda: "wait" in wifi.asked)
    keys = [give(hall, "codex", HELD), give(hall, "codex", "print('next')")]
    wait_for(lambda: wifi.asked.count("hold") > 1)
    pair.laptop.write("go", "")
    assert pair.news(2) == ["completed: done", "completed: next"]
    assert (pair.started, wifi.lost) == (keys, [kind])


def test_a_task_that_failed_while_its_claim_was_on_the_way_holds_up_nothing(pair, wifi):
    def hold_back(ask, reply):
        if ask == "claim" and key.encode() in reply:
            arrives.wait(20)

    hall, arrives, wifi.loses = pair.start(SHORT_LEASE), threading.Event(), hold_back
    key = give(hall, "codex", HANG)
    pair.work(url=wifi.address)
    assert "vanished" in pair.news()[0]
    queued = give(hall, "codex", "print('next')")
    arrives.set()
    assert pair.news() == ["completed: next"]
    assert pair.started in ([queued], [key, queued])
    assert not any(alive(int(pid)) for _, pid in pair.runs)


# Restarts


@EITHER_SIGNAL
def test_work_goes_on_through_a_restart_of_the_bridge(pair, how):
    hall = pair.start()
    pair.work()
    key, pid = pair.begin("print('busy', flush=True); " + HELD)
    queued = give(hall, "codex", "until('again'); print('next')")
    pair.home.bridge.stop(how)
    (pair.hall,) = restart(pair.home, pair.cloud, hall)
    pair.step("busy")
    pair.laptop.write("go", "")
    assert pair.news() == ["completed: busy"]  # Its first line.

    pid = int(wait_for(lambda: dict(pair.runs).get(queued)))
    pair.home.bridge.stop(how)
    pair.laptop.write("again", "")
    wait_for(lambda: not alive(pid), "the work to end while the bridge is away")
    (pair.hall,) = restart(pair.home, pair.cloud, pair.hall)
    assert (pair.news()[-1], pair.started) == ("completed: next", [key, queued])


@EITHER_SIGNAL
def test_a_restart_of_the_worker_fails_its_task_and_the_next_one_runs(pair, how):
    hall = pair.start(SHORT_LEASE)
    worker = pair.work()
    key, pid = pair.begin(HANG)
    family, queued = (pid, int(pair.step(r"\d+"))), give(hall, "codex", "print('next')")
    worker.stop(how)
    pair.work()
    failure, success = pair.news(2)
    assert re.match(f"failed: Its worker {'was stopped' if how == signal.SIGTERM else 'vanished'}", failure)
    assert (success, pair.started) == ("completed: next", [key, queued])
    assert not any(map(alive, family))


@pytest.mark.slow
def test_a_task_whose_worker_went_while_the_bridge_was_down_fails_in_the_end(pair):
    hall = pair.start(SHORT_LEASE)
    worker = pair.work()
    key, _ = pair.begin(HANG)
    pair.home.bridge.kill()
    assert worker.stop() == 0
    (pair.hall,) = restart(pair.home, pair.cloud, hall)
    pair.work()
    assert ("vanished" in pair.news()[0], pair.started) == (True, [key])
