"""Mail between speakers: names, identity, recall, renames and the size of a mailbox."""

import re

import pytest

from support import StdioClient
from support.post import agents, ask, endpoint, heard, inbox, restart, send, start_speakers, texts, unread

NOTHING = "No new messages."


def test_a_message_is_read_once_by_its_recipient_alone(home, cloud):
    kitchen, study, hall = start_speakers(home, cloud, "客厅", "书房", "hall")
    send(kitchen, "书房", "七点吃饭 🍜")
    assert hall.ok("read_messages") == kitchen.ok("read_messages") == NOTHING
    assert heard(study) == [("客厅", "七点吃饭 🍜")]
    assert study.ok("read_messages") == NOTHING


def test_all_reaches_everyone_but_the_sender(home, cloud):
    ann, bob, cat = start_speakers(home, cloud, "ann", "bob", "cat")
    for word in ("all", "ALL", "所有人"):
        assert "bob, cat" in ann.ok("send_message", {"to": word, "content": "dinner"})
        assert heard(bob) == heard(cat) == [("ann", "dinner")]
    assert ann.ok("read_messages") == NOTHING


def test_the_first_list_says_who_one_is_and_names_peers_that_are_offline(home, cloud):
    cloud.refuse("bob")
    home.configure(endpoint(cloud, "ann"), endpoint(cloud, "bob"), "[agent codex]")
    home.start(wait=False)
    ann = cloud.wait_link("ann")
    assert ann.listed["send_message"]["description"].startswith("You are ann. You can reach: bob, codex.")
    assert ann.listed["read_messages"]["description"].startswith("You are ann.")
    assert {"remind", "create_task", "get_task", "reply_task"} <= set(ann.listed)
    assert not {"agent_register", "agent_list", "get_messages"} & set(ann.listed)
    assert ann.ok("send_message", {"action": "list_users"}) == "You are ann. Others: bob, codex"
    send(ann, "bob", "for later")
    assert "for later" in home.cli("call", "read_messages", "--as", "bob").out


def test_a_lone_speaker_has_the_tools_and_no_one_to_send_to(home, cloud):
    (ann,) = start_speakers(home, cloud, "ann")
    assert {"send_message", "read_messages"} <= set(ann.listed)
    for to in ("", "all", "对方", "bob"):
        assert "admin" in ann.fails("send_message", {"to": to, "content": "anyone?"})
    assert ann.ok("read_messages", {"action": "list_outbox"}) == "No messages."


def test_arguments_cannot_change_who_sends_or_reads(home, cloud):
    ann, bob, cat = start_speakers(home, cloud, "ann", "bob", "cat")
    key = send(ann, "bob", "private", **{"from": "cat", "user": "cat"})
    for action in ("read", "list_inbox", "list_outbox"):
        assert "private" not in cat.ok("read_messages", {"action": action, "user": "bob", "from": "ann"})
    cat.fails("send_message", {"action": "recall", "msg_id": key, "from": "ann", "user": "ann"})
    assert heard(bob, user="cat") == [("ann", "private")]


def test_names_match_regardless_of_case_width_and_spaces(home, cloud):
    ann, named, _ = start_speakers(home, cloud, "ann", "小智B two", "cat")
    spellings = ["小智b TWO", "小智Ｂ　ｔｗｏ", " 小智 B two ", "小智Btwo", "“小智B two”"]
    for spelling in spellings:
        send(ann, spelling, spelling.strip())
    assert heard(named) == [("ann", spelling.strip()) for spelling in spellings]


def test_with_one_peer_a_vague_name_means_that_peer_and_a_wrong_one_is_refused(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    ann.ok("send_message", {"content": "omitted"})
    words = ["对方", "另一个小智", "the other one", "The Other Speaker", "你"]
    for word in words:
        send(ann, word, word)
    assert ann.fails("send_message", {"to": "grandma", "content": "lost"}) == (
        "There is no user grandma. You can reach: bob."
    )
    assert [text for _, text in heard(bob)] == ["omitted", *words]


def test_with_several_peers_a_vague_name_is_refused_with_the_real_ones(home, cloud):
    ann, _, _ = start_speakers(home, cloud, "ann", "bob", "cat")
    for to in ("", "对方", "the other one", "bo", "../bob"):
        assert "bob, cat" in ann.fails("send_message", {"to": to, "content": "lost"})
    assert ann.ok("read_messages", {"action": "list_outbox"}) == "No messages."


def test_a_removed_speaker_gets_no_more_mail(home, cloud):
    ann, _, _ = start_speakers(home, cloud, "ann", "bob", "cat")
    send(ann, "bob", "first")
    home.cli("remove", "bob")
    refusal = home.cli("call", "send_message", '{"to": "bob", "content": "x"}', "--as", "ann", ok=False)
    assert "There is no user bob. You can reach: cat." in refusal.err


def test_an_empty_or_huge_message_is_refused(home):
    ann, bob = agents(home, "ann", "bob")
    assert "empty" in ann.fails("send_message", {"to": "bob", "content": " \n"})
    assert "100000" in ann.fails("send_message", {"to": "bob", "content": "x" * 100_001})
    assert "100000" in ann.fails("send_message", {"to": "bob", "content": "x", "metadata": {"a": "x" * 100_001}})
    send(ann, "bob", "字" * 100_000)
    assert unread(bob) == ["字" * 100_000]


def test_listing_leaves_the_position_alone_and_reset_rewinds_it(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    first = send(ann, "bob", "one")
    assert heard(bob) == [("ann", "one")]
    second = send(ann, "bob", "two")
    assert heard(bob, action="list_inbox") == [("ann", "one"), ("ann", "two")]
    assert bob.ok("read_messages", {"action": "get_position"}) == "1 unread of 2."
    outbox = ann.ok("read_messages", {"action": "list_outbox"})
    assert re.findall(r"To bob \[.* (msg_\w+) (\w+)\]: (.*)", outbox) == [
        (first, "read", "one"),
        (second, "unread", "two"),
    ]
    bob.ok("read_messages", {"action": "reset_position"})
    assert heard(bob) == [("ann", "one"), ("ann", "two")]


def test_a_speaker_hears_chinese(home, cloud):
    ann, bob = start_speakers(home, cloud, "小智A", "小智B", config="[bridge]\nlanguage = zh")
    assert ann.listed["send_message"]["description"].startswith("你是小智A。可发给：小智B。")
    assert ann.ok("send_message", {"content": "吃饭"}).startswith("已发给小智B")
    assert bob.ok("calculate", {"expression": "1+1"}).endswith(
        "[你有 1 条未读消息，最新一条来自小智A。请调用 read_messages。]"
    )
    assert re.fullmatch(r"来自小智A \[.*\]: 吃饭", bob.ok("read_messages"))


# Recall


def test_a_recalled_message_is_shown_nowhere(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", expect=["codex"])
    (codex,) = agents(home, "codex")
    key = send(ann, "all", "the password is swordfish")
    assert ann.ok("send_message", {"action": "recall", "msg_id": key}) == "Recalled."
    assert bob.ok("read_messages") == NOTHING
    bob.ok("read_messages", {"action": "reset_position"})
    assert bob.ok("read_messages") == NOTHING
    assert heard(bob, action="list_inbox") == [("ann", "(recalled)")]
    assert "swordfish" not in ann.ok("read_messages", {"action": "list_outbox"})
    assert [(m["status"], m["message"]) for m in ask(codex, "get_messages")["messages"]] == [("recalled", "")]


def test_recall_takes_the_last_message_by_default_and_says_if_it_came_too_late(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    ann.fails("send_message", {"action": "recall"})
    key = send(ann, "bob", "one")
    send(ann, "bob", "two")
    assert ann.ok("send_message", {"action": "recall"}) == "Recalled."
    assert heard(bob) == [("ann", "one")]
    bob.fails("send_message", {"action": "recall", "msg_id": key})
    assert "already been read" in ann.ok("send_message", {"action": "recall", "msg_id": key})


# Renames


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_renaming_a_user_keeps_the_mail_and_frees_the_old_name(home, cloud, running):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "to the old name")
    send(bob, "ann", "from the old name")
    if not running:
        home.bridge.stop()
    home.cli("user", "bob", "书房")
    if not running:
        restart(home, cloud, ann, bob)
    assert "From ann" in home.cli("call", "read_messages", "--as", "书房").out
    assert "From 书房" in home.cli("call", "read_messages", "--as", "ann").out
    assert "Sent to 书房" in home.cli("call", "send_message", "to=bob", "content=x", "--as", "ann").out  # Its endpoint.
    home.cli("user", "bob", "卧室")
    refusal = home.cli("call", "send_message", "to=书房", "content=x", "--as", "ann", ok=False)
    assert "You can reach: 卧室." in refusal.err


def test_mail_follows_its_speaker_through_edits_by_hand(home, cloud):
    def configure(*speakers):
        home.configure(*(f"[endpoint {name}]\nurl = {cloud.url(name)}\nuser = {user}" for name, user in speakers))

    def inbox_of(user):
        return re.findall(r"\]: (.*)", home.cli("call", "read_messages", '{"action":"list_inbox"}', "--as", user).out)

    configure(("up", "ann"), ("down", "bob"))
    home.cli("call", "send_message", '{"to": "ann", "content": "for upstairs"}', "--as", "bob")
    configure(("up", "bob"), ("down", "ann"))
    assert (inbox_of("bob"), inbox_of("ann")) == (["for upstairs"], [])
    configure(("attic", "bob"), ("down", "ann"))
    assert inbox_of("bob") == ["for upstairs"]


def test_a_speaker_cannot_be_given_the_name_of_a_registered_agent(home, cloud):
    home.configure(endpoint(cloud, "ann"))
    (codex,) = agents(home, "codex")
    home.cli("call", "send_message", '{"to": "codex", "content": "for the agent"}', "--as", "ann")
    assert "codex" in home.cli("user", "ann", "Codex", ok=False).err.lower()
    assert unread(codex) == ["for the agent"]


# Order, and what counts as read


def test_order_and_newness_do_not_depend_on_the_clock(home):
    source = "import time, xiaozhi_bridge\nreal = time.time\ntime.time = lambda: real() - 4e7\nxiaozhi_bridge.main()\n"
    command = [home.command[0], home.write("slow_clock.py", source), "mcp", "--as", "behind"]
    behind = StdioClient(home.spawn(command, talk=True))
    ann, bob = agents(home, "ann", "bob")
    send(ann, "bob", "1")
    assert unread(bob) == ["1"]
    for number, sender in enumerate([behind, ann, behind], 2):
        send(sender, "bob", str(number))
    answer = ask(bob, "read_messages")
    assert texts(answer) == ["2", "3", "4"]
    assert answer["messages"][2]["created_at"] < answer["messages"][1]["created_at"]


def test_reading_marks_only_what_the_reply_carried(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="max_result_bytes = 1024")
    sent = [f'{number} "引号" \\ ' + "字" * 40 for number in range(20)]
    for text in sent:
        send(ann, "bob", text)
    got = []
    while batch := heard(bob):
        assert len(bob.received[-1].encode()) <= 1024
        got += [text for _, text in batch]
        left = len(sent) - len(got)
        assert (f"[{left} more unread" in bob.received[-1]) == bool(left)
        assert bob.ok("read_messages", {"action": "get_position"}) == f"{left} unread of 20."
    assert got == sent


def test_a_message_longer_than_a_reply_is_read_in_parts(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="max_result_bytes = 1024")
    long = "".join(f'{number}段"🍜' for number in range(400))
    send(ann, "bob", long)
    send(ann, "bob", "after")
    parts = []
    while batch := heard(bob):
        parts += [text for _, text in batch]
    assert len(parts) > 3
    assert "".join(part.removesuffix("…") for part in parts) == long + "after"


# The size of a mailbox


@pytest.mark.parametrize("where", ["bridge.ini", ".env", "environment"])
def test_a_full_mailbox_drops_the_oldest_read_mail_and_never_unread(home, where):
    if where == "bridge.ini":
        home.configure("[bridge]\nmailbox_size = 3")
    elif where == ".env":
        home.write(".env", "MSG_MAX_PER_BOX=3\n")
    else:
        home.env["MSG_MAX_PER_BOX"] = "3"
    ann, bob = agents(home, "ann", "bob")
    for text in "123":
        send(ann, "bob", text)
    assert ann.fails("send_message", {"to": "bob", "content": "4"}) == "The mailbox of bob is full of unread mail."
    assert unread(bob, limit=2) == ["1", "2"]
    send(ann, "bob", "4")
    assert inbox(bob) == ["2", "3", "4"]
    send(ann, "bob", "5")
    assert "full" in ann.fails("create_task", {"to": "bob", "message": "6"})
    assert unread(bob) == ["3", "4", "5"]


def test_a_message_to_all_names_those_whom_it_missed(home, cloud):
    ann, _, cat = start_speakers(home, cloud, "ann", "bob", "cat", config="[bridge]\nmailbox_size = 1")
    send(ann, "bob", "fills it")
    answer = ann.ok("send_message", {"to": "all", "content": "dinner"})
    assert re.fullmatch(r"Sent to cat \(msg_\w+\)\. Not to bob: the mailbox is full\.", answer)
    assert heard(cat) == [("ann", "dinner")]


def test_a_speaker_learns_of_an_agent_that_registers_later(home, cloud):
    (ann,) = start_speakers(home, cloud, "ann")
    (codex,) = agents(home, "codex")
    ann.notification("notifications/tools/list_changed")
    assert "You can reach: codex." in ann.tools()["send_message"]["description"]
    send(ann, "codex", "hello")
    assert unread(codex) == ["hello"]
