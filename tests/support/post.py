"""Speakers and coding agents around one post office."""

import contextlib
import fcntl
import json
import re
import sys

from .programs import Command


def endpoint(cloud, user, *keys):
    """A section for a speaker whose section name, user and cloud agent are all the same."""
    return "\n".join([f"[endpoint {user}]", f"url = {cloud.url(user)}", *keys])


def start_speakers(home, cloud, *users, config="", env=None, expect=()):
    """Run the bridge with a speaker for each user, and return their links. Leading keys belong to the last one.

    `expect` names the agents that will join: an unexpected one changes the tool list, for which links are redialled.
    """
    home.configure(*(endpoint(cloud, user) for user in users), config, *(f"[agent {name}]" for name in expect))
    home.start(env=env, wait=False)
    return [cloud.wait_link(user) for user in users]


def restart(home, cloud, *links):
    """Run the bridge again after it has ended, and return the links that replace these."""
    home.start(wait=False)
    return [cloud.wait_link(link.agent, after=link) for link in links]


def agents(home, *names):
    """An `mcp --as` process for each name."""
    clients = [home.mcp("--as", name, handshake=False) for name in names]
    for client in clients:
        client.handshake()
        client.tools()  # Unlike the handshake, this waits until the agent is registered.
    return clients


def ask(agent, tool, /, **arguments):
    """An agent's successful call, parsed. A notice of new mail comes as a later item and is left out."""
    result = agent.call(tool, arguments)
    assert not result.is_error, result
    return json.loads(result["content"][0]["text"])


def send(client, to, content, **more):
    """Send through any door, and return the message's id."""
    return re.search(r"msg_\w+", client.ok("send_message", {"to": to, "content": content, **more}))[0]


def give(client, to, message, **more):
    """Create a task through any door, and return its id."""
    return re.search(r"task-\w+", client.ok("create_task", {"to": to, "message": message, **more}))[0]


def outcome(agent, task_id):
    """A task, once it has ended."""
    for _ in range(3):
        task = ask(agent, "get_task", task_id=task_id, wait_seconds=15)
        if task["status"] not in ("pending", "running"):
            return task
    raise AssertionError(f"it did not end: {task}")


def texts(answer):
    return [message["message"] for message in answer["messages"]]


def unread(agent, **arguments):
    """Read an agent's new mail, and return the texts."""
    return texts(ask(agent, "read_messages", **arguments))


def drain(agent):
    """Read until nothing is left, and return the texts."""
    found = []
    while batch := unread(agent):
        found += batch
    return found


def inbox(agent):
    return texts(ask(agent, "read_messages", action="list_inbox"))


def heard(speaker, **arguments):
    """Read at the Xiaozhi door, and return (sender, text) for each one-line message."""
    return re.findall(r"^From (.+?) \[.*?\]: (.*)$", speaker.ok("read_messages", arguments), re.MULTILINE)


def call_as(home, user, tool, **arguments):
    """What the `call` verb prints for a call that must succeed."""
    return home.cli("call", tool, json.dumps(arguments), "--as", user).out


def stored(home, pattern="mail/*/*.json"):
    """Files of the store. Those of one folder come oldest first."""
    return sorted((home.path / "data/post").glob(pattern))


@contextlib.contextmanager
def store_held(home):
    with open(home.path / "data/post/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def script(home, name, source):
    """Write a Python program into the home, and return its command."""
    return Command(sys.executable, "-S", home.write(name, source))
