"""Mail, notes and reminders belong to a user: they follow a rename, and never go to a newcomer."""

import pytest

from support import wait_for
from support.post import agents, ask, call_as, give, inbox, send, stored

ALL = ["mail", "note", "reminder"]
running_or_not = pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])


def speaker(cloud, name, user, token="first"):
    return f"[endpoint {name}]\nurl = {cloud.url(token)}\nuser = {user}"


def furnish(home, user):
    call_as(home, "admin", "send_message", to=user, content="old-mail")
    call_as(home, user, "add_note", content="old-note")
    call_as(home, user, "remind", content="old-reminder", in_seconds=3600)


def belongings(home, user):
    """Which of the things that `furnish` made this user has."""
    shown = call_as(home, user, "read_messages", action="list_inbox")
    shown += call_as(home, user, "list_notes") + call_as(home, user, "remind", action="list")
    return [kind for kind in ALL if f"old-{kind}" in shown]


def edit(home, *sections):
    """Save bridge.ini by hand, and wait until a running bridge has taken it in."""
    home.configure(*sections)
    if home.bridge:
        names = [section.partition("]")[0].split()[1] for section in sections]
        users = [section.partition("user = ")[2] for section in sections]
        home.bridge.wait_status(
            lambda status: [link["name"] for link in status["links"]] == names and status["users"] == ["admin", *users]
        )


@pytest.fixture
def running():
    return True


@pytest.fixture
def study(home, cloud, running):
    """Ann, at the endpoint "study", has a message, a note and a reminder."""
    home.configure(speaker(cloud, "study", "Ann"))
    if running:
        home.start()
    furnish(home, "Ann")


# Renames


@running_or_not
def test_everything_follows_a_rename_by_command(home, study):
    home.cli("user", "study", "小安")
    assert belongings(home, "小安") == ALL


@pytest.mark.parametrize("fields", ["new_name", "user", "url", "new_name user", "new_name user url"])
def test_everything_follows_a_change_in_the_panel(home, cloud, study, fields):
    values = {"new_name": "den", "user": "Anna", "url": cloud.url("second")}
    change = {field: values[field] for field in fields.split()}
    assert home.bridge.http("/api/endpoints/study", change, method="PATCH").status == 200
    assert belongings(home, change.get("user", "Ann")) == ALL
    home.bridge.kill()
    assert "old-note" in call_as(home, change.get("user", "Ann"), "list_notes")


@running_or_not
@pytest.mark.parametrize(
    ("name", "user", "token"),
    [("den", "Ann", "first"), ("study", "Anna", "first"), ("den", "Anna", "first"), ("den", "Ann", "second")],
    ids=["name", "user", "name and user", "name and token"],
)
def test_everything_follows_an_edit_by_hand(home, cloud, study, name, user, token):
    edit(home, speaker(cloud, name, user, token))
    assert belongings(home, user) == ALL


def test_everything_follows_edits_that_leave_nothing_as_it_was(home, cloud, study):
    edit(home, speaker(cloud, "den", "Anna"))
    edit(home, speaker(cloud, "attic", "Anna", "second"))
    home.bridge.stop()
    assert belongings(home, "Anna") == ALL


def test_an_agents_tasks_and_replies_follow_a_renamed_speaker(home, cloud, study):
    (codex,) = agents(home, "codex")
    task = give(codex, "Ann", "water the plants")
    call_as(home, "Ann", "send_message", to="codex", content="soon")
    home.bridge.http("/api/endpoints/study", {"new_name": "den", "user": "Anna"}, method="PATCH")
    wait_for(lambda: ask(codex, "get_task", task_id=task)["to"] == "Anna", "the agent to learn the name")
    assert [message["from"] for message in ask(codex, "read_messages")["messages"]] == ["Anna"]
    call_as(home, "Anna", "reply_task", task_id=task, status="completed")
    send(codex, "Anna", "many thanks")
    assert "many thanks" in call_as(home, "Anna", "read_messages")
    assert belongings(home, "Anna") == ALL


def test_a_reminder_falls_due_under_the_new_name(home, cloud):
    home.configure(speaker(cloud, "study", "Ann"))
    call_as(home, "Ann", "remind", content="water the plants", in_seconds=1)
    edit(home, speaker(cloud, "den", "Anna"))
    wait_for(lambda: "water the plants" in call_as(home, "Anna", "read_messages"), "the reminder")


def test_a_typo_that_hides_an_endpoint_for_a_while_costs_nothing(home, cloud, study):
    home.configure(speaker(cloud, "study", "Ann").replace("[endpoint", "[endpiont"))
    home.bridge.wait_status(lambda status: status["problems"], "the typo to be seen")
    edit(home, speaker(cloud, "study", "Anna"))
    assert belongings(home, "Anna") == ALL


# Newcomers


@running_or_not
@pytest.mark.parametrize(
    ("name", "token", "user"),
    [("study", "second", "Bob"), ("study", "first", "Bob"), ("study", "second", "Ann")],
    ids=["same endpoint", "same endpoint and token", "same endpoint and user"],
)
def test_a_newcomer_gets_nothing_of_a_removed_user(home, cloud, study, name, token, user):
    home.cli("remove", "study")
    home.cli("add", name, cloud.url(token), user)
    assert belongings(home, user) == []


def test_a_newcomer_gets_nothing_of_one_removed_in_the_panel(home, cloud, study):
    assert home.bridge.http("/api/endpoints/study", method="DELETE").status == 200
    assert (
        home.bridge.http("/api/endpoints", {"name": "study", "url": cloud.url("second"), "user": "Bob"}).status == 200
    )
    assert belongings(home, "Bob") == []


@running_or_not
def test_a_newcomer_gets_nothing_of_one_removed_by_hand(home, cloud, study):
    edit(home)
    home.cli("add", "study", cloud.url("second"), "Bob")
    assert belongings(home, "Bob") == []


def test_a_newcomer_written_in_by_hand_gets_nothing_of_a_removed_user(home, cloud, study):
    edit(home)
    edit(home, speaker(cloud, "study", "Bob", "second"))
    assert belongings(home, "Bob") == []


@running_or_not
def test_a_newcomer_who_takes_the_names_that_a_rename_freed_starts_empty(home, cloud, study):
    edit(home, speaker(cloud, "den", "Anna"))
    home.cli("add", "study", cloud.url("second"), "Ann")
    assert (belongings(home, "Ann"), belongings(home, "Anna")) == ([], ALL)


@running_or_not
def test_a_newcomer_added_in_the_same_save_as_a_rename_starts_empty(home, cloud, study):
    edit(home, speaker(cloud, "den", "Anna"), speaker(cloud, "study", "Bob", "second"))
    assert (belongings(home, "Bob"), belongings(home, "Anna")) == ([], ALL)


def test_an_agent_that_takes_a_removed_speakers_name_starts_empty(home, study):
    home.cli("remove", "study")
    (agent,) = agents(home, "Ann")
    assert (inbox(agent), ask(agent, "remind", action="list")["reminders"]) == ([], [])


def test_a_speaker_that_takes_a_removed_agents_name_starts_empty(home, cloud):
    (codex,) = agents(home, "codex")
    send(codex, "codex", "old-mail")
    codex.close()
    home.cli("remove", "codex")
    home.cli("add", "study", cloud.url(), "codex")
    assert belongings(home, "codex") == []


def test_remove_says_that_the_data_is_kept_and_the_same_speaker_gets_it_back(home, cloud, study):
    said = home.cli("remove", "study").out
    assert "kept" in said and "data/post" in said
    kept = "".join(file.read_text() for file in stored(home, "**/*.json"))
    assert [kind for kind in ALL if f"old-{kind}" in kept] == ALL
    home.cli("add", "study", cloud.url("first"), "Ann")
    assert belongings(home, "Ann") == ALL
