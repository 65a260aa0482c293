"""The post office against itself undisturbed: seeded histories, stopped or failed at every file operation."""

import builtins
import errno
import itertools
import os
import random
import shutil

import pytest

import xiaozhi_bridge as xb
from support import ROOT

CONFIG = """
[bridge]
mailbox_size = 4
[agent ann]
[agent bob]
on_message = true
[agent cat]
worker = true
accept_from = *
[endpoint 客厅]
url = ws://127.0.0.1:9/mcp/?token=never-dialled
user = 小智A
[contact dad]
type = ntfy
url = http://127.0.0.1:9/never-pushed
follows = ann
"""
NAMES = ("ann", "bob", "cat")
NOW = 1_800_000_000
DAILY = xb.Schedule("day", 8 * 3600 + 7 * 60)  # It is not due at NOW in any zone.
CALL = {"tool": "calculate", "arguments": {}, "globs": []}
WRITES = "write fsync replace unlink mkdir rmdir ftruncate link".split()
READS = "open read listdir stat fstat statvfs".split()


class Killed(BaseException):
    """The process is gone: nothing that it tries from here on has any effect."""


class Disk:
    """Counts the file operations under a folder, and makes one of them fail, or that one and all later ones."""

    def __init__(self, monkeypatch):
        self.error, self.count = None, 0
        monkeypatch.setattr(os, "fsync", lambda fd: None)  # Nothing here loses power, and it would be slow.
        for name in WRITES + READS:
            monkeypatch.setattr(os, name, self._guarded(getattr(os, name), name in WRITES))
        monkeypatch.setattr(builtins, "open", self._guarded(builtins.open, False))

    def _guarded(self, real, is_write):
        def guarded(*args, **options):
            if self.error and (is_write or self.spoils_reads):
                self.count += 1
                if self.count == self.at or (self.count > self.at and self.lasts):
                    raise self.error
            return real(*args, **options)

        return guarded

    def attempt(self, work, error, at, lasts):
        """Whether the work ended well, and whether it came as far as the failure."""
        self.error, self.at, self.lasts, self.count = error, at, lasts, 0
        self.spoils_reads = getattr(error, "errno", 0) == errno.EIO
        try:
            work()
            return True, self.count >= at
        except (Killed, xb.Fault):
            return False, self.count >= at
        finally:
            self.error = None


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(xb.time, "time", lambda: NOW)
    monkeypatch.setattr(xb, "boot_moment", lambda: 0)  # Or the stopped clock would seem to step back.
    return Disk(monkeypatch)


def office(home):
    return xb.PostOffice(xb.read_config(str(home), ini=xb.Ini(CONFIG)), None, True)


def contents(post):
    """All that any user could see, without the ids, which are random."""

    def gather():
        seen = {}
        for user in list(post.people.values()):
            mail = post.inboxes.listing(user, xb.MailQuery(), False)[0]
            seen[user.name] = {
                "mail": [(each["from"], each["message"], each["status"]) for each in mail],
                "reminders": [(each["to"], each["message"], each["due"]) for each in post.reminders.listing(user)],
                "tasks": [(each["message"], each["status"], each["result"]) for each in post.tasks.listing(user)],
                "notes": [each["content"] for each in post.notes.listing(user)],
                "list": [each["content"] for each in post.notes.listing(user, "shop")] if post.notes.names() else [],
                "deliveries": sum(entry.owner == user.id for entry in post.store.folder("deliveries").entries()),
            }
        assert post.store.check() == []
        return seen

    post.perform(bool)  # This starts the timed calls that are due.
    while post.reminders.started:
        post.perform(lambda: post.reminders.end_call(post.reminders.started.popleft(), xb.Text("It failed.")))
    return post.perform(gather)


def history(seed):
    """Steps, each a function of a post office. Those that need an id look it up, so that a copy can take them too."""
    rng = random.Random(seed)

    def step(kind, name, other, text):
        def work(post):
            user = post.directory.user(name)
            tasks = [task["task_id"] for task in post.tasks.listing(user) if task["status"] not in xb.ENDED]
            if kind == "send":
                post.mail.send(user, other, text, {})
            elif kind == "recall":
                post.mail.recall(user, "", "", "")
            elif kind == "task":
                post.tasks.create(user, "cat", text, {}, True)
            elif kind == "claim":
                post.tasks.claim(post.directory.user("cat"))
            elif kind == "end" and tasks:
                post.tasks.reply(user, tasks[0], "completed" if name == "cat" else "cancelled", text, None)
            elif kind == "remind":
                post.reminders.set(user, other, text, due)
            elif kind == "call":
                post.reminders.set(user, "", text, due, CALL)
            elif kind == "move":
                post.reminders.move(user, xb.ReminderQuery(to=name), "in 2 hours")
            elif kind == "cancel":
                post.reminders.recall(user, xb.ReminderQuery("all"))
            elif kind == "note":
                post.notes.add(user, list_name, [text, text + "b"])
            elif kind == "clear":
                post.notes.clear(user, list_name, 0, "")
            elif kind == "strike":
                for note in post.notes.listing(user, list_name)[:1]:
                    post.notes.clear(user, list_name, note["number"], "")
            elif kind == "undo":
                post.notes.undo(user, list_name)
            elif kind in ("delivered", "undelivered"):
                delivery = post.deliveries.next(post.directory.user(hooked).id, hook)
                if delivery and kind == "delivered":
                    post.deliveries.succeed(delivery)
                elif delivery:
                    post.deliveries.fail(delivery, xb.Text("Refused."))
            elif kind == "read":
                handout = post.inboxes.take(user, xb.MailQuery(limit=1))
                post.inboxes.receipts.append((handout, True))
                post.inboxes.settle_receipts()

        due = xb.Due(NOW + rng.choice([-1, -1, 1000]), rng.choice([None, DAILY]))
        list_name, (hooked, hook) = (
            rng.choice(["", "shop", "shop"]),
            rng.choice([("dad", xb.PUSH), ("bob", "on_message")]),
        )
        return kind, lambda post: post.perform(lambda: work(post))

    kinds = "send read read recall claim end remind note clear".split()
    kinds += "call move cancel strike undo delivered undelivered".split()
    kinds = ["send", "note", "remind", "task", *rng.sample(kinds, len(kinds))]  # The first give the rest work to do.
    return [step(kind, rng.choice(NAMES), rng.choice([*NAMES, "all"]), f"第{n}条") for n, kind in enumerate(kinds)]


def without_history(state):
    """Read mail may be dropped a little later than it would have been, and its deliveries with it."""
    return {
        name: {**own, "mail": [each for each in own["mail"] if each[2] == "unread"], "deliveries": None}
        for name, own in state.items()
    }


def is_one_of(state, before, after):
    if state in (before, after):
        return True
    nothing_lost = all(set(after[name]["mail"]) <= set(own["mail"]) for name, own in state.items())
    nothing_doubled = all(len(own["mail"]) <= len(after[name]["mail"]) + 2 for name, own in state.items())
    return nothing_lost and nothing_doubled and without_history(state) == without_history(after)


FAILURES = {
    "killed": (Killed(), True),
    "full": (OSError(errno.ENOSPC, "No space left on device"), False),
    "failing once": (OSError(errno.EIO, "Input/output error"), False),
    "failing": (OSError(errno.EIO, "Input/output error"), True),
    "read-only": (OSError(errno.EROFS, "Read-only file system"), True),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("seed", range(2))
def test_at_whichever_step_it_stops_a_change_is_made_whole_or_not_at_all(tmp_path, disk, seed, failure):
    (error, lasts), steady, trials = FAILURES[failure], tmp_path / "steady", itertools.count()
    for kind, work in history(f"{seed} {failure}"):
        before, start = contents(office(steady)), shutil.copytree(steady, tmp_path / f"start{next(trials)}")
        disk.attempt(lambda work=work: work(office(steady)), None, 0, False)
        after = contents(office(steady))
        for at in itertools.count(1):
            home = shutil.copytree(start, tmp_path / "trial")
            post = office(home)
            succeeded, was_reached = disk.attempt(lambda work=work, post=post: work(post), error, at, lasts)
            for handout, _ in post.inboxes.receipts:
                handout.lock.close()  # As the process's end would.
            state = contents(office(home))
            assert is_one_of(state, before, after), (kind, at)
            assert not succeeded or kind == "read" or is_one_of(state, after, after), (kind, at)
            assert not os.path.exists(home / "data/post/plan.json") and not list(home.glob("data/post/tmp/*"))
            shutil.rmtree(home)
            if not was_reached:
                break


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("repeat", [None, DAILY], ids=["once", "daily"])
@pytest.mark.parametrize("call", [None, CALL], ids=["reminder", "call"])
def test_what_falls_due_comes_once_at_whichever_step_it_stops(tmp_path, disk, failure, repeat, call):
    def see_through(post):
        post.perform(bool)
        while post.reminders.started:
            made.append(post.reminders.started.popleft())
            post.perform(lambda: post.reminders.end_call(made[-1], None))

    (error, lasts), post = FAILURES[failure], office(tmp_path / "start")
    post.perform(lambda: post.reminders.set(post.directory.user("ann"), "all", "tea", xb.Due(NOW - 1, repeat), call))
    for at in itertools.count(1):
        home, made = shutil.copytree(tmp_path / "start", tmp_path / "trial"), []
        post = office(home)
        _, was_reached = disk.attempt(lambda post=post: see_through(post), error, at, lasts)
        see_through(office(home))
        state = contents(office(home))
        assert len(state["ann"]["reminders"]) == bool(repeat), at
        if call:
            told = ["may or may not" in words for _, words, _ in state["ann"]["mail"]]
            assert (len(made), told) in [(1, []), (1, [True]), (0, [True])], at
        else:
            assert [len(state[name]["mail"]) for name in ("bob", "cat", "dad")] == [1, 1, 1], at
        shutil.rmtree(home)
        if not was_reached:
            break


@pytest.mark.parametrize("failure", FAILURES)
def test_an_upgrade_that_is_stopped_at_any_step_is_made_again_whole(tmp_path, disk, failure):
    def old_home(name):
        shutil.copytree(ROOT / "tests/samples/format-1", tmp_path / name / "data")
        return tmp_path / name

    expected, originals = contents(office(old_home("steady"))), sorted((ROOT / "tests/samples/format-1").iterdir())
    assert expected["小智A"]["notes"] == ["买牛奶", "call the plumber"]
    for at in itertools.count(1):
        home = old_home(str(at))
        post = office(home)
        _, was_reached = disk.attempt(
            lambda post=post: post.perform(bool), FAILURES[failure][0], at, FAILURES[failure][1]
        )
        assert contents(office(home)) == expected, at
        kept = sorted(home.glob("data/*.format-1-??????"))
        assert [file.read_bytes() for file in kept] == [file.read_bytes() for file in originals]
        shutil.rmtree(home)
        if not was_reached:
            break


def test_one_process_carries_on_after_failures_and_agrees_with_a_fresh_one(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(xb.Backoff, "delay", lambda *_: 0)
    rng, post = random.Random(0), office(tmp_path)
    for kind, work in itertools.chain.from_iterable(map(history, range(10))):
        error, lasts = FAILURES[rng.choice(["full", "failing once", "failing", "read-only"])]
        at = rng.randrange(1, 40) if kind != "read" else 10**6
        disk.attempt(lambda work=work: work(post), error, at, lasts)
        assert contents(post) == contents(office(tmp_path)), kind
