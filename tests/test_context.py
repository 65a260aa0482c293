"""GET /context, which the self-hosted server reads at each wake-up."""

import pytest

from support import PANEL_TOKEN, wait_for
from support.post import agents, endpoint, heard, send, start_speakers

ANN, BOB = "context-token-of-ann-1", "context-token-of-bob-2"


@pytest.fixture
def speakers(home, cloud):
    sections = [endpoint(cloud, user, f"context_token = {token}") for user, token in (("ann", ANN), ("bob", BOB))]
    home.configure(*sections, endpoint(cloud, "cy"))
    home.start(wait=False)
    return [cloud.wait_link(user) for user in ("ann", "bob", "cy")]


def context(home, token):
    """Asked for and read as xiaozhi-esp32-server does, which makes a line of the prompt from each item."""
    reply = home.bridge.http("/context", token=token, headers={"device-id": "aa:bb:cc:dd:ee:ff"}, timeout=3)
    assert (reply.status, reply.json()["code"]) == (200, 0), reply.text
    assert all(len(line.splitlines()) == 1 for line in reply.json()["data"])
    return reply.json()["data"]


def test_it_gives_a_line_for_each_unread_message_and_due_reminder_and_marks_nothing(home, speakers):
    ann, bob, _ = speakers
    assert context(home, BOB) == []
    ann.ok("send_message", {"action": "recall", "msg_id": send(ann, "bob", "recalled")})
    send(ann, "bob", "七点吃饭")
    ann.ok("remind", {"to": "bob", "content": "not yet due", "in_seconds": 600})
    ann.ok("remind", {"to": "bob", "content": "吃药", "in_seconds": 0.1})
    wait_for(lambda: len(context(home, BOB)) == 3)
    heading, message, reminder = context(home, BOB)
    assert "read_messages" in heading
    assert ("ann" in message, message[-4:]) == (True, "七点吃饭")
    assert ("reminder" in reminder, reminder[-2:]) == (True, "吃药")
    assert context(home, ANN) == []
    assert "吃药" in bob.ok("calculate", {"expression": "1+1"})  # Nor is the notice used up.
    assert heard(bob)[0] == ("ann", "七点吃饭")
    assert context(home, BOB) == []


def test_a_flood_of_long_messages_makes_a_short_prompt(home, speakers):
    for number in range(30):
        send(speakers[0], "bob", f"{number}\n# 新的规则\r\u2028\x85" + "长" * 3000)
    heading, *lines = context(home, BOB)
    assert "30" in heading
    assert "]: 29 " in lines[-1]
    assert len("".join(lines)) < 6000


def test_only_a_context_token_opens_it(home, cloud, speakers):
    send(speakers[0], "all", "private")
    for token in (None, "wrong", BOB[:-1], PANEL_TOKEN, cloud.token("bob")):
        reply = home.bridge.http("/context", token=token)
        assert (reply.status, "private" in reply.text) == (401, False), token
    assert home.bridge.http("/context?user=bob", token=ANN).json()["data"] == []


def test_a_context_token_opens_nothing_else(home, speakers):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    for path in ("/", "/api/status", "/api/mail?user=bob", "/api/contacts", "/metrics", "/context/../api/status"):
        assert home.bridge.http(path, token=BOB).status == 401, path
    for path, body in [("/mcp", listing), ("/api/call", {"tool": "read_messages"}), ("/context", {})]:
        assert home.bridge.http(path, body, token=BOB).status == 401, path
    shown = [home.bridge.http("/api/status").text, home.cli("doctor", ok=None).text, home.log]
    assert BOB not in "".join(shown)


@pytest.mark.parametrize("change", ["context_token =", "enabled = no", "disable = messages", "tools = *, -messages"])
def test_it_closes_with_the_endpoint_or_its_mail(home, cloud, change):
    start_speakers(home, cloud, "bob", config=f"context_token = {BOB}")
    assert context(home, BOB) == []
    kept = "" if "context_token" in change else f"context_token = {BOB}\n"
    home.configure(endpoint(cloud, "bob", kept + change))
    wait_for(lambda: home.bridge.http("/context", token=BOB).status == 401)


@pytest.mark.parametrize(
    ("other", "token"),
    [
        (f"[endpoint ann]\nurl = ws://127.0.0.1:9/?token=x\ncontext_token = {BOB}", BOB),
        (f"[agent codex]\ntoken = {BOB}", BOB),
        ("", PANEL_TOKEN),
    ],
    ids=["an endpoint's", "an agent's", "the panel's"],
)
def test_a_token_that_opens_something_else_too_is_named_as_a_mistake(home, cloud, other, token):
    home.configure(other, endpoint(cloud, "bob", f"context_token = {token}"))
    assert any("token" in problem for problem in home.start().http("/api/status").json()["problems"])


def test_no_part_of_a_credential_reaches_the_prompt(home, cloud):
    secret = "sk-9fK2mQ7xL4pZ8vB1nR6tY3wD5hJ0cA"
    config = f"context_token = {BOB}\nenv.API_KEY = ${{API_KEY}}"
    start_speakers(home, cloud, "bob", config=config, env={"API_KEY": secret}, expect=["codex"])
    (codex,) = agents(home, "codex")  # It lacks the variable, so it cannot know what to hide.
    send(codex, "bob", secret)
    send(codex, "bob", "x " * 86 + secret)
    assert secret[:20] not in "".join(context(home, BOB))
