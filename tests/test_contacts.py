"""[contact]: each push service, and the queue that feeds them."""

import contextlib
import re
import signal
import socket
import threading
import time

import pytest

from support import PANEL_TOKEN, Response, WebServer, free_port, stays, wait_for
from support.clock import Clock
from support.post import agents, ask, heard, restart, send, start_speakers, unread
from support.push import (
    SERVICES,
    WEB_PAGE,
    Bark,
    DingTalk,
    Feishu,
    Gotify,
    Ntfy,
    PushPlus,
    ServerChan,
    Telegram,
    WeCom,
    XiaozhiGo,
    dingtalk_sign,
    feishu_sign,
)

QUICK = "[bridge]\nretry_min = 0.01\nretry_max = 0.05"
AWKWARD = '该出门了😀 "带伞" \\n <b>&amp;</b> _*[\n第二行\t𠮷👨‍👩‍👧 '
HOUR, DAY = 3600, 86400
each_service = pytest.mark.parametrize("kind", SERVICES, ids=lambda kind: kind.type)


@pytest.fixture
def speaker(home, cloud):
    """speaker(*sections) runs the bridge, and returns the speaker ann."""

    def speaker(*sections, bridge=QUICK, **options):
        config = "\n".join([*sections, bridge, "ping_interval = 3600", "ping_timeout = 3600"])
        return start_speakers(home, cloud, "ann", config=config, **options)[0]

    return speaker


@pytest.fixture
def clock(home):
    return Clock(home, None)


@pytest.fixture
def phone(own):
    """A service with no rate that a test would meet."""
    return own(Gotify())


@pytest.fixture
def gate():
    """An event for a service to wait on. It opens when the test ends."""
    gate = threading.Event()
    yield gate
    gate.set()


def words(service):
    """What was shown, less who it is from."""
    return [text.partition(": ")[2] for text in list(service.shown)]


def outbox(link):
    return link.ok("read_messages", {"action": "list_outbox"})


def wait_outbox(link, key, state):
    wait_for(lambda: f"{key} {state}]" in outbox(link), f"the outbox to say {state}")


def told(link):
    """The one notice that a speaker is about to get."""
    ((_, text),) = heard(link, wait_seconds=15)
    return text


def contacts(home):
    return {contact["name"]: contact for contact in home.bridge.http("/api/contacts").json()}


def tries(service, count):
    wait_for(lambda: len(service.requests) >= count, f"{count} tries")


def time_out(link, clock):
    link.ping()  # By now the request's deadline is set.
    clock.hurry(40)
    link.ping()  # Wakes the bridge.


# The services


def test_the_mocks_sign_as_the_published_vectors_do():
    assert dingtalk_sign(1700000000000, "SECdemo") == "lOvVf9TQCVugV68mGbSZCg0gzOl1SVjxWi1MyVZCUuA="
    assert feishu_sign(100, "demo") == "jquNHnVOwmDRfw+vqTIrY5dooJAgi5EcRtLsQE4wfXg="


@each_service
def test_a_message_arrives_as_written_and_a_long_one_is_cut_to_fit(own, speaker, kind):
    service = own(kind())
    ann = speaker(service.section("爸爸"))
    send(ann, "爸爸", AWKWARD + "end")
    wait_outbox(ann, send(ann, "爸爸", AWKWARD * 900), "delivered")
    short, long = words(service)
    assert short == AWKWARD + "end"
    assert "ann" in service.shown[0]
    assert long.endswith("…")
    assert (AWKWARD * 900).startswith(long[:-1])
    assert len(long.encode()) > service.holds
    assert len(service.requests) == 2
    assert heard(ann) == []


@each_service
def test_a_wrong_key_is_told_to_the_sender_and_shown_to_the_owner_without_the_key(home, own, speaker, kind):
    service = own(kind())
    ann = speaker(service.section())
    wrong, service.key = service.key, "another"
    key = send(ann, "dad", "time to go")
    notice = told(ann)
    assert notice.startswith('Not delivered to dad: "time to go".')
    assert f"{key} not delivered]" in outbox(ann)
    assert (len(service.requests), service.shown) == (1, [])

    code = re.search(r"The answer was: \w+ (\w+)", notice)[1]
    seen = [wait_for(lambda: contacts(home)["dad"]["error"]), home.bridge.http("/api/status").text]
    seen += [home.cli(verb, ok=None).text for verb in ("status", "doctor")]
    for text in seen:
        assert code in text
        assert "a delivery failed" in text
    for text in [*seen, notice, home.log, home.bridge.output]:
        assert wrong not in text
        assert len(service.secret) < 4 or service.secret not in text


def test_a_failure_is_still_shown_when_the_bridge_is_not_running(home, own, speaker):
    robot = own(WeCom())
    ann = speaker(robot.section())
    robot.script = [robot.no(93000, "invalid webhook url")]
    send(ann, "dad", "time to go")
    told(ann)
    home.bridge.stop()
    assert "93000 invalid webhook url" in home.cli("doctor", ok=False).text


def test_a_failure_is_no_longer_a_problem_once_a_later_push_works(home, speaker, phone):
    ann = speaker(phone.section())
    phone.script = [phone.no(401)]
    send(ann, "dad", "one")
    home.bridge.wait_status(lambda status: status["problems"])
    send(ann, "dad", "two")
    home.bridge.wait_status(lambda status: not status["problems"])
    home.cli("doctor")


@pytest.mark.parametrize(
    ("kind", "path", "key"),
    [
        (ServerChan, "/KEY.send", ServerChan.key),
        (Bark, "/KEY/", Bark.key),
        (Bark, "/KEY/", "ynJxQeVfTbRkWmZpLcHdUa"),  # One in fifty has no digit.
    ],
)
def test_a_key_that_the_service_quotes_back_is_hidden(home, own, speaker, kind, path, key):
    service = own(kind())
    ann = speaker(f"[contact dad]\ntype = {service.type}\nurl = {service.url(path.replace('KEY', key))}")
    service.key = "another"
    send(ann, "dad", "hello")
    assert key not in told(ann) + home.cli("status", ok=None).text + home.log


@each_service
def test_each_code_is_final_or_retried_as_the_vendor_says(own, speaker, clock, kind):
    service = own(kind())
    ann = speaker(service.section())
    for code in service.final:
        clock.hurry(70)  # Past any rate.
        service.requests.clear()
        service.script = [service.no(code)]
        send(ann, "dad", "final")
        assert str(code) in told(ann) or kind is Telegram
        assert (len(service.requests), service.shown) == (1, [])
    clock.hurry(70)
    service.script = [*map(service.no, service.later), Response(WEB_PAGE, 502)]
    wait_outbox(ann, send(ann, "dad", "later"), "delivered")
    assert (words(service), service.script, heard(ann)) == (["later"], [], [])


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (WeCom, {}),
        (WeCom, b""),
        (Feishu, {"msg": "success"}),
        (ServerChan, []),
        (PushPlus, {"code": 0}),
        (Bark, {"code": 400, "message": "no"}),
        (Telegram, {"ok": False, "description": "no"}),
        (XiaozhiGo, {"success": False, "message": "设备不在线"}),
    ],
)
def test_http_200_without_the_success_code_is_not_a_delivery(own, speaker, kind, answer):
    service = own(kind())
    service.script = [Response(answer)] * 3
    ann = speaker(service.section())
    send(ann, "dad", "hello")
    assert told(ann).startswith("Not delivered")


def test_dingtalk_is_waited_for_while_it_bars_us_and_may_quote_its_code(own, speaker):
    robot = own(DingTalk())
    robot.script = [Response(WEB_PAGE), Response({"status": 1111, "punish": "deny"})] * 4
    robot.yes = {"errcode": "0", "errmsg": "ok"}
    ann = speaker(robot.section())
    wait_outbox(ann, send(ann, "dad", "hello"), "delivered")
    assert len(robot.requests) == 9


@pytest.mark.parametrize("kind", [DingTalk, Feishu])
def test_a_retry_hours_later_is_signed_anew_and_says_when_it_was_sent(own, speaker, clock, kind):
    robot = own(kind())
    robot.clock = clock.now
    robot.script = [lambda request: clock.step(2 * HOUR) or Response(status=503)]
    send(speaker(robot.section()), "dad", "hello")
    assert re.search(r"\d\d:\d\d.*hello", robot.wait()[0])


def test_dingtalk_shows_once_what_it_took_without_saying_so_even_across_a_kill(home, cloud, own, speaker, gate):
    robot = own(DingTalk())

    def take_and_hang(request):
        robot.shown.append(robot.take(request, request.json()))
        gate.wait()
        return Response(status=502)

    robot.script = [take_and_hang]
    ann = speaker(robot.section())
    send(ann, "dad", "same words")
    robot.wait()
    home.bridge.kill()
    (ann,) = restart(home, cloud, ann)
    wait_outbox(ann, send(ann, "dad", "same words"), "delivered")
    assert (len(robot.requests), words(robot)) == (3, ["same words"] * 2)


def test_dingtalk_does_not_take_a_daily_reminder_for_a_double(own, speaker, clock):
    robot = own(DingTalk())
    robot.clock = clock.now
    ann = speaker(robot.section())
    ann.ok("remind", {"to": "dad", "content": "吃药", "at": "每天早上八点"})
    for day in (1, 2, 3):
        clock.step(DAY)
        clock.hurry(70)
        robot.wait(day)
    assert words(robot) == ["吃药"] * 3


@pytest.mark.parametrize(
    ("kind", "path", "keys"),
    [
        (Bark, "/KEY", ""),
        (Bark, "/KEY/这里改成你自己的推送内容", ""),
        (Bark, "/KEY/Title/Body%20Text?group=home", ""),
        (Bark, "", "secret = KEY"),
        (PushPlus, "", "secret = KEY"),
        (PushPlus, "/send?token=KEY", ""),
        (Gotify, "/", "secret = KEY\nfield.priority = 8"),
        (Gotify, "/message?token=KEY", ""),
        (Ntfy, "/KEY/", f"secret = {Ntfy.secret}\nfield.priority = 5"),
        (Ntfy, "", f"secret = {Ntfy.secret}\nfield.topic = KEY"),
        (Telegram, "/botKEY/sendMessage?chat_id=-1001234567890", ""),
        (XiaozhiGo, "", "secret = KEY\nfield.device_id = 1234"),
    ],
)
def test_a_url_works_in_each_form_that_its_service_hands_out(own, speaker, kind, path, keys):
    service = own(kind())
    ann = speaker("[contact dad]", f"type = {kind.type}", f"url = {service.url(path)}", keys.replace("KEY", kind.key))
    send(ann, "dad", "hello")
    wait_for(lambda: service.shown or "not delivered" in outbox(ann))
    assert words(service) == ["hello"], heard(ann)


def test_a_long_name_still_gives_a_title_that_fits(home, cloud, own):
    service = own(ServerChan())
    (link,) = start_speakers(home, cloud, "ann", config=f"user = {'厅' * 30}\n{service.section()}")
    send(link, "dad", "hello")
    service.wait()


@pytest.mark.netns  # These are the real hosts. Nothing is sent, and from here nothing could be.
def test_the_type_is_found_from_the_url(home):
    urls = [
        ("wecom", "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=KEY"),
        ("dingtalk", "https://oapi.dingtalk.com/robot/send?access_token=KEY"),
        ("feishu", "https://open.feishu.cn/open-apis/bot/v2/hook/KEY"),
        ("feishu", "https://open.larksuite.com/open-apis/bot/v2/hook/KEY"),
        ("serverchan", "https://sctapi.ftqq.com/KEY.send"),
        ("serverchan", "https://123.push.ft07.com/send/KEY.send"),
        ("serverchan", "https://123.max.ft07.com/KEY.send"),
        ("pushplus", "https://www.pushplus.plus/send?token=KEY"),
        ("bark", "https://api.day.app/KEY/"),
        ("ntfy", "https://ntfy.sh/KEY"),
        ("gotify", "https://gotify.example/message?token=KEY"),
        ("telegram", "https://api.telegram.org/bot1:KEY/sendMessage?chat_id=1"),
        ("homeassistant", "http://127.0.0.1:8123/api/services/notify/mobile_app_x\nsecret = KEY"),
        ("xiaozhi-go", "http://127.0.0.1:8080/api/open/v1/devices/inject-message\nsecret = KEY\nfield.device_id = a"),
    ]
    home.configure(*(f"[contact c{n}]\nurl = {url.replace('KEY', Bark.key)}" for n, (_, url) in enumerate(urls)))
    status = home.start().http("/api/status")
    assert status.json()["problems"] == []
    assert [contact["type"] for contact in status.json()["contacts"]] == [kind for kind, _ in urls]
    assert Bark.key not in status.text


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("type = bark", "url is missing"),
        ("url = {url}/x", "Set type"),
        ("url = {url}/x\ntype = wechat", "wecom"),
        ("url = ws://127.0.0.1:9/x\ntype = bark", "http"),
        ("url = ${{DAD_ROBOT}}", "DAD_ROBOT"),
        ("url = {url}/x\ntype = wecom\nsecret = abc", "takes no secret"),
        ("url = {url}/x\ntype = gotify\nsecret = 你的令牌", "ASCII"),
        ("url = {url}/x\ntype = telegram", "field.chat_id"),
        ("url = {url}/x\ntype = telegram\nchat_id = 1", "chat_id"),
        ("url = {url}\ntype = pushplus", "secret is missing"),
        ("url = {url}\ntype = ntfy", "topic"),
        ("url = {url}\ntype = xiaozhi-go\nsecret = abc", "field.device_id"),
        ("url = {url}/x\ntype = bark\nfollows = nobody", "nobody"),
    ],
)
def test_doctor_names_a_mistake_in_a_contact_and_sends_nothing(home, web, keys, named):
    home.configure("[contact dad]", keys.format(url=web.url("")))
    lines = home.cli("doctor", ok=None).out.splitlines()
    assert any("dad" in line and named in line and not line.startswith("ok") for line in lines), lines
    assert web.requests == []


def test_mail_waits_while_a_contact_has_a_mistake_and_goes_once_it_is_mended(home, own, speaker):
    service = own(Telegram())
    ann = speaker(service.section().replace("field.chat_id", "field.chat"))
    key = send(ann, "dad", "hello")
    stays(lambda: f"{key} being sent]" in outbox(ann) and not service.requests, 0.5)
    home.configure(home.config.read_text().replace("field.chat", "field.chat_id"))
    assert service.wait()[0].endswith("hello")


# The queue


def test_messages_keep_their_order_through_retries_and_hold_up_no_other_contact(own, speaker, phone, gate):
    other = own(Gotify())
    phone.script = [lambda request: gate.wait() and phone.no(408), *map(phone.no, (425, 429, 500, 502, 503, 504))]
    ann = speaker(phone.section("dad"), other.section("mum"))
    keys = [send(ann, "dad and mum", text) for text in "123"]
    other.wait(3)
    assert re.findall(r"To dad .* (msg_\w+) being sent", outbox(ann)) in (keys, keys[::-1])
    gate.set()
    phone.wait(3)
    assert words(phone) == words(other) == list("123")


def test_the_sender_is_not_told_that_it_has_been_sent_before_it_has(home, phone):
    home.configure(phone.section())
    (codex,) = agents(home, "codex")
    assert ask(codex, "send_message", to="dad", content="hello")["status"] == "queued"
    assert "not running" in home.cli("call", "send_message", '{"to": "dad", "content": "again"}').out
    home.start(wait=False)
    phone.wait(2)
    assert words(phone) == ["hello", "again"]
    wait_for(lambda: ask(codex, "read_messages", action="list_outbox")["messages"][0]["status"] == "delivered")


def test_retries_come_ever_later_up_to_retry_max(speaker, phone):
    times = []
    phone.script = [lambda request: times.append(time.monotonic()) or phone.no(503)] * 7
    send(speaker(phone.section(), bridge="[bridge]\nretry_min = 0.1\nretry_max = 0.4"), "dad", "hello")
    phone.wait()
    gaps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]
    assert gaps[0] > 0.06
    assert min(gaps[2:]) > 0.25
    assert gaps[-1] < 2


def test_a_push_is_retried_until_it_is_a_day_old(home, speaker, clock, phone):
    phone.script = [phone.no(503)] * 10_000
    ann = speaker(phone.section())
    key = send(ann, "dad", "hello")
    tries(phone, 6)
    clock.step(23 * HOUR)
    tries(phone, len(phone.requests) + 3)
    assert f"{key} being sent]" in outbox(ann)
    assert "still trying" in contacts(home)["dad"]["error"]
    assert wait_for(lambda: home.log.count("HTTP 503")) == 1
    clock.step(2 * HOUR)
    assert "503" in told(ann)
    assert f"{key} not delivered]" in outbox(ann)


def test_a_message_that_grew_old_while_the_bridge_was_off_still_gets_five_tries(home, clock, phone):
    phone.script = [phone.no(503)] * 9
    home.configure(phone.section(), QUICK)
    (codex,) = agents(home, "codex")
    send(codex, "dad", "one")
    send(codex, "dad", "two")
    clock.step(3 * DAY)
    home.start(wait=False)
    phone.wait()
    assert (words(phone), len(phone.requests)) == (["two"], 10)
    assert unread(codex)[0].startswith('Not delivered to dad: "one"')


def test_a_web_page_for_an_answer_gets_three_tries(speaker, phone):
    phone.script = [Response(WEB_PAGE)] * 9
    ann = speaker(phone.section())
    send(ann, "dad", "hello")
    assert "Check url and type" in told(ann)
    assert len(phone.requests) == 3


def test_no_answer_in_time_gets_three_tries(speaker, clock, phone, gate):
    phone.script = [lambda request: gate.wait() and phone.no(503)] * 9
    ann = speaker(phone.section())
    key = send(ann, "dad", "hello")
    for count in (1, 2, 3):
        tries(phone, count)
        time_out(ann, clock)
    wait_outbox(ann, key, "not delivered")
    assert len(phone.requests) == 3


def test_an_outage_in_which_connecting_hangs_is_waited_out(own, speaker, clock, ca):
    """As DNS does when the line is down. No request has left, so another try cannot make a double."""
    with socket.create_server(("127.0.0.1", 0)) as silent, contextlib.ExitStack() as held:
        port = silent.getsockname()[1]
        contact = f"[contact dad]\ntype = gotify\nurl = https://127.0.0.1:{port}/message"
        ann = speaker(contact, bridge=f"{QUICK}\nca_file = {ca.file}")
        key = send(ann, "dad", "hello")
        silent.settimeout(15)
        for _ in range(4):
            with contextlib.suppress(TimeoutError):
                held.enter_context(silent.accept()[0])
            assert heard(ann) == []
            time_out(ann, clock)
    own(WebServer(port=port, tls=ca.server())).route("/message", {})
    wait_outbox(ann, key, "delivered")


def test_being_sent_to_a_login_page_is_not_a_delivery(speaker, phone):
    phone.script = [Response(status=302, headers={"Location": phone.url("/login")})]
    ann = speaker(phone.section())
    send(ann, "dad", "hello")
    assert told(ann).startswith("Not delivered")


@pytest.mark.parametrize("kind", [Ntfy, Telegram])
def test_a_pause_that_the_service_asks_for_is_kept(own, speaker, clock, kind):
    service = own(kind())
    asked = service.no(429, retry_after=90) if kind is Telegram else Response({}, 429, {"Retry-After": "90"})
    service.script = [asked]
    ann = speaker(service.section())
    send(ann, "dad", "hello")
    tries(service, 1)
    stays(lambda: len(service.requests) == 1, 0.3)
    clock.hurry(80)
    stays(lambda: ann.ping() and len(service.requests) == 1, 0.5)
    clock.hurry(11)
    service.wait()


@pytest.mark.parametrize(
    ("kind", "most", "seconds"), [(WeCom, 20, 60), (DingTalk, 20, 60), (PushPlus, 5, 60), (Ntfy, 60, 5)]
)
def test_a_burst_waits_for_the_services_rate(own, speaker, clock, kind, most, seconds):
    service = own(kind())
    ann = speaker(service.section())
    for number in range(most + 1):
        send(ann, "dad", str(number))
    service.wait(most)
    clock.hurry(seconds - 5)
    stays(lambda: ann.ping() and len(service.requests) == most, 0.5)
    clock.hurry(300)
    service.wait(most + 1)
    assert words(service) == [str(number) for number in range(most + 1)]


@pytest.mark.parametrize(("kind", "most"), [(Feishu, 5), (Telegram, 1)])
def test_two_contacts_on_one_robot_share_its_rate_for_a_second(own, speaker, kind, most):
    service, times = own(kind()), []
    service.script = [lambda request: times.append(time.monotonic())] * 9
    ann = speaker(service.section("dad"), service.section("mum"))
    for number in range((most + 1) // 2):
        send(ann, "all", str(number))
    service.wait(most + 1)
    assert times[most] - times[0] > 0.8


def test_the_queue_survives_an_outage_and_a_kill(home, cloud, own, speaker):
    port = free_port()
    ann = speaker(f"[contact dad]\ntype = gotify\nurl = http://127.0.0.1:{port}\nsecret = {Gotify.key}")
    keys = [send(ann, "dad", text) for text in "123"]
    wait_for(lambda: contacts(home)["dad"]["error"])
    home.bridge.kill()
    (ann,) = restart(home, cloud, ann)
    assert "still trying" in wait_for(lambda: contacts(home)["dad"]["error"])
    phone = own(Gotify(port=port))
    wait_outbox(ann, keys[-1], "delivered")
    assert (words(phone), heard(ann), contacts(home)["dad"]["error"]) == (list("123"), [], None)


def test_a_push_that_is_under_way_at_a_stop_is_not_made_twice(home, cloud, speaker, phone, gate):
    phone.script = [lambda request: gate.wait() and None]
    ann = speaker(phone.section())
    send(ann, "dad", "one")
    tries(phone, 1)
    home.bridge.popen.send_signal(signal.SIGTERM)
    stays(lambda: home.bridge.running, 0.5)
    gate.set()
    assert home.bridge.wait() == 0
    (ann,) = restart(home, cloud, ann)
    wait_outbox(ann, send(ann, "dad", "two"), "delivered")
    assert words(phone) == ["one", "two"]


def test_a_message_recalled_while_it_waits_is_never_pushed(speaker, phone, gate):
    phone.script = [lambda request: gate.wait() and phone.no(503)]
    ann = speaker(phone.section("dad", "follows = ann"))
    first, second = send(ann, "dad", "being tried"), send(ann, "me", "behind it")
    tries(phone, 1)
    for key in (first, second):
        assert ann.ok("send_message", {"action": "recall", "msg_id": key}).startswith("Recalled.")
    gate.set()
    last = send(ann, "dad", "kept")
    wait_outbox(ann, last, "delivered")
    assert words(phone) == ["kept"]
    assert "already" in ann.ok("send_message", {"action": "recall", "msg_id": last})


@pytest.mark.parametrize("when", ["running", "stopped"])
def test_removing_a_contact_tells_those_whose_messages_were_waiting(home, cloud, speaker, phone, when):
    phone.script = [phone.no(503)] * 9
    ann = speaker(phone.section(), bridge="[bridge]\nretry_min = 600\nretry_max = 600", expect=["codex"])
    (codex,) = agents(home, "codex")
    send(codex, "dad", "hello")
    tries(phone, 1)
    if when == "stopped":
        home.bridge.stop()
    home.configure(home.config.read_text().replace(phone.section(), ""))
    if when == "stopped":
        restart(home, cloud, ann)
    assert unread(codex, wait_seconds=15) == ['Not delivered to dad: "hello". The contact has been removed.']
    wait_for(lambda: "dad" not in codex.ok("send_message", {"action": "list_users"}))
    assert (home.status()["problems"], len(phone.requests)) == ([], 1)


def test_mending_a_url_is_tried_at_once(home, own, speaker, phone):
    phone.script, better = [phone.no(503)], own(Gotify())
    ann = speaker(phone.section(), bridge="[bridge]\nretry_min = 600\nretry_max = 600")
    send(ann, "dad", "hello")
    tries(phone, 1)
    home.configure(home.config.read_text().replace(phone.url(), better.url()))
    better.wait()


def test_delivered_messages_do_not_fill_a_contacts_mailbox(speaker, phone):
    ann = speaker(phone.section(), bridge="[bridge]\nmailbox_size = 2")
    for number in range(6):
        wait_outbox(ann, send(ann, "dad", str(number)), "delivered")


# Following


def test_a_follower_gets_a_speakers_messages_and_reminders_and_they_stay_unread(home, cloud, phone):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=phone.section("dad", "follows = Bob"))
    send(bob, "ann", "not followed")
    send(ann, "bob", "dinner")
    bob.ok("remind", {"content": "pills", "in_seconds": 0.2})
    assert phone.wait(2) == ["Message for bob from ann: dinner", "Reminder for bob: pills"]
    assert heard(bob) == [("ann", "dinner"), ("bob", "pills")]


def test_a_follower_gets_one_push_however_many_ways_a_message_reaches_it(home, cloud, phone):
    ann, _, _ = start_speakers(home, cloud, "ann", "bob", "cy", config=phone.section("dad", "follows = bob, cy"))
    targets = ["bob and dad", "dad and bob", "bob and cy", "all"]
    for to in targets:
        send(ann, to, to)
    for count, to in enumerate(targets, len(targets) + 1):
        ann.ok("remind", {"to": to, "content": "due: " + to, "in_seconds": 0.1})
        phone.wait(count)
    wait_outbox(ann, send(ann, "dad", "last"), "delivered")
    assert words(phone) == [*targets, *("due: " + to for to in targets), "last"]


def test_a_follower_follows_a_speaker_through_a_rename(home, speaker, phone):
    speaker(phone.section("dad", "follows = ann"))
    home.cli("user", "ann", "客厅")
    home.cli("call", "send_message", '{"to": "客厅", "content": "hello"}')
    assert "客厅" in phone.wait()[0]


def test_notices_of_failure_do_not_go_round(home, own, speaker, web):
    phones = [own(Gotify()), own(Gotify())]
    sections = [phone.section(f"p{number}", "follows = ann") for number, phone in enumerate(phones)]
    for phone in phones:
        phone.key = "another"
    ann = speaker(f"webhook = {web.url('/gone')}", *sections)
    send(ann, "me", "hello")
    wait_for(lambda: [len(each.requests) for each in (*phones, web)] == [3, 3, 3], "the message, and two notices each")
    stays(lambda: sum(len(each.requests) for each in (*phones, web)) == 9, 0.5)
    assert len(heard(ann)) == 4


def test_a_reminder_that_cannot_be_pushed_is_told_to_whoever_set_it(speaker, phone):
    phone.script = [phone.no(401)]
    ann = speaker(phone.section("奶奶", "aliases = 外婆"))
    ann.ok("remind", {"to": "外婆", "content": "吃药", "in_seconds": 0.1})
    assert told(ann).startswith('Not delivered to 奶奶: "吃药"')


# Who a contact is


def test_an_agent_that_lacks_the_contacts_variables_can_still_reach_it(home, speaker, phone):
    section = "[contact dad]\nurl = ${DAD_URL}\ntype = gotify\nsecret = ${DAD_KEY}\nfollows = ann\naliases = 爸爸"
    speaker(section, env={"DAD_URL": phone.url(), "DAD_KEY": phone.key}, expect=["codex"])
    (codex,) = agents(home, "codex")
    send(codex, "爸爸", "direct")
    send(codex, "ann", "followed")
    phone.wait(2)
    assert words(phone) == ["direct", "followed"]


def test_a_contact_takes_no_task_and_no_agent_takes_its_name(home, speaker, phone):
    ann = speaker(phone.section(), expect=["codex"])
    assert "send_message" in ann.fails("create_task", {"to": "dad", "message": "buy milk"})
    assert "[contact dad]" in home.mcp().fails("agent_register", {"agent_id": "Dad"})
    posing = home.run([*home.command, "mcp", "--as", "dad"])
    assert "[contact dad]" in posing.text
    assert phone.requests == []


def test_a_credential_in_a_message_is_not_pushed(home, cloud, own, speaker, phone):
    robot = own(DingTalk())
    ann = speaker(phone.section(), robot.section("group"))
    secrets = [cloud.token("ann"), PANEL_TOKEN, robot.secret, robot.key]
    send(ann, "dad", f"look: {cloud.url('ann')} {PANEL_TOKEN} {robot.secret} {robot.url()} end")
    (text,) = phone.wait()
    assert text.endswith(" end")
    assert [secret for secret in secrets if secret in text] == []


def test_a_notice_of_failure_does_not_push_the_start_of_a_credential(home, own, speaker, phone):
    robot, secret = own(WeCom()), DingTalk.secret
    robot.script = [robot.no(93000)]
    other = "[contact other]\ntype = dingtalk\nurl = http://127.0.0.1:9/\nsecret = ${SIGNING}"
    sections = [robot.section("group"), phone.section("dad", "follows = codex"), other]
    speaker(*sections, env={"SIGNING": secret}, expect=["codex"])
    (codex,) = agents(home, "codex")  # It lacks the variable, so it cannot know what to hide.
    send(codex, "group", secret)
    assert secret[:20] not in phone.wait()[0]
