"""A link that drops, goes silent or is refused comes back by itself, and never hammers."""

import itertools
import time

from support import Cloud, fake_server, stays, wait_for
from support.xiaozhi import Link
from xiaozhi_bridge import Backoff, Settings


def gaps(attempts):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(attempts)]


def test_a_working_link_is_redialled_at_once_however_it_ends(connect, cloud):
    settings = "[bridge]\nretry_min = 60\nstable_after = 0\nlist_wait = 20"
    link = connect(settings, f"[upstream fake]\ncommand = {fake_server()}")
    child = link.ok("fake_pid")
    for code in (4004, 1000, None, 1001, 1011, None):
        link.close(code) if code else link.abort()
        link = cloud.wait_link(after=link, timeout=10)
        assert link.ok("fake_pid") == child


def test_a_tls_link_comes_back_from_a_close_a_reset_junk_and_silence(home, own, ca):
    cloud = own(Cloud(tls=ca.server()))
    settings = f"[bridge]\nca_file = {ca.file}\nstable_after = 0\nping_interval = 0.2\nping_timeout = 1.5"
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", settings)
    home.start()
    link = cloud.wait_link()
    for end in (Link.close, Link.abort, lambda link: link.send_bytes(b"junk"), Link.go_silent):
        end(link)
        link = cloud.wait_link(after=link)
    assert "internal error" not in home.log


def test_a_link_that_keeps_dropping_is_slowed_down(connect, cloud, home):
    link = connect("[bridge]\nretry_min = 60\nstable_after = 600")
    for _ in range(3):
        link.close(4004, "Internal server error")
        link = cloud.wait_link(after=link)
    link.close(4004, "Internal server error")
    entry = home.bridge.wait_state("main", "retrying")
    assert "4004 Internal server error" in entry["reason"]
    assert entry["retry_in"] > 20
    assert len(cloud.attempts) == 4


def test_failures_back_off_to_the_limit_and_never_give_up(home, cloud):
    cloud.refuse(status=503)
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", "[bridge]\nretry_min = 0.05\nretry_max = 0.4")
    bridge = home.start()
    wait_for(lambda: len(cloud.attempts) >= 11, "eleven dials")
    waits = gaps(cloud.attempts[:11])
    assert min(waits[3:]) > 0.25
    assert max(waits) < 5
    assert "503" in bridge.wait_state("main", "retrying")["reason"]
    assert home.log.count("503") == 1
    cloud.accept()
    assert "calculate" in cloud.wait_link().listed


def test_the_default_waits_start_quick_are_jittered_and_stay_within_a_minute():
    backoff, settings = Backoff(), Settings()
    waits = [backoff.delay(settings) for _ in range(2000)]
    assert sum(waits[:3]) < 5
    assert all(30 < wait <= 60 for wait in waits[10:])
    assert len(set(waits[10:])) > 50
    assert backoff.delay(settings, worked_for=3600) == 0
    assert backoff.delay(settings) < 1
    assert settings.ping_interval + settings.ping_timeout < 60


def test_a_server_that_is_down_is_reached_when_it_comes_up(home, cloud):
    cloud.stop()
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", "[bridge]\nretry_max = 0.2")
    entry = home.start().wait_state("main", "retrying")
    assert (entry["cause"], entry["connected"]) == ("network", False)
    assert "Cannot connect to 127.0.0.1" in entry["reason"]
    cloud.start()
    assert home.bridge.wait_state("main", "ready")["cause"] is None


def test_a_refused_token_waits_minutes_and_holds_up_no_one(home, cloud, relay):
    cloud.tokens["old"] = cloud.mint("old", expires_in=-86400)
    urls = {"cloud": cloud.url("bad"), "relay": relay.url("bad"), "old": cloud.url("old"), "good": cloud.url()}
    for server, agent in ((cloud, "bad"), (relay, "bad"), (cloud, "old")):
        server.refuse(agent)
    home.configure("[bridge]\nretry_min = 0.01", *(f"[endpoint {name}]\nurl = {url}" for name, url in urls.items()))
    bridge = home.start()
    for name, cause, words in (("cloud", "token", "401"), ("relay", "token", "1008"), ("old", "expired", "expired on")):
        entry = bridge.wait_state(name, "refused")
        assert (entry["cause"], entry["dials"], entry["connected"]) == (cause, 1, False)
        assert words in entry["reason"]
        assert "Copy a new endpoint URL" in entry["reason"]
        assert 120 < entry["retry_in"] <= 300
    bridge.wait_state("good", "ready")


def test_a_refused_token_is_still_tried_again(home, cloud, relay):
    cloud.tokens["main"] = cloud.mint("main", expires_in=-86400)
    cloud.refuse()
    relay.refuse()
    endpoints = f"[endpoint cloud]\nurl = {cloud.url()}\n[endpoint relay]\nurl = {relay.url()}"
    home.configure("[bridge]\nretry_refused = 0.3", endpoints)
    bridge = home.start()
    wait_for(lambda: len(cloud.attempts) > 2 and len(relay.attempts) > 2, "further dials")
    cloud.accept()
    relay.accept()
    relay.wait_link().handshake()
    assert bridge.wait_state("cloud", "ready")["cause"] is None
    assert bridge.wait_state("relay", "ready")["cause"] is None


def test_a_silent_link_is_found_by_ping_and_status_says_so(connect, cloud, home):
    link = connect("[bridge]\nping_interval = 0.2\nping_timeout = 1.5\nretry_max = 0.2")
    stays(lambda: link.live, 2, "a quiet link that answers pings")
    cloud.refuse(status=503)
    link.go_silent()
    assert home.bridge.wait_state("main", "retrying")["connected"] is False
    wait_for(lambda: "no answer to ping" in home.log, "the cause to be logged")
    cloud.accept()
    cloud.wait_link(after=link).ping()


def test_a_peer_that_stops_reading_in_mid_answer_is_found_too(connect, cloud):
    limits = "max_message_bytes = 16000000\nmax_result_bytes = 16000000"
    settings = "[bridge]\nping_interval = 0.5\nping_timeout = 2\nlist_wait = 20"
    link = connect(limits, settings, f"[upstream fake]\ncommand = {fake_server()}")
    link.go_silent()
    link.begin_call("fake_big", {"count": 12_000_000})
    link.begin("ping")
    assert cloud.wait_link(after=link).ok("fake_echo", {"text": "back"}) == "back"


def test_the_relays_deaf_socket_is_replaced(home, relay):
    home.configure(f"[endpoint main]\nurl = {relay.url()}", "[bridge]\nping_interval = 0.2\nping_timeout = 1.5")
    home.start()
    first = relay.wait_link()
    first.handshake()
    first.go_silent()
    cured = relay.wait_link(after=first)
    assert [link.deaf for link in relay.links] == [False, True, False]
    assert "calculate" in cured.handshake()
    stays(lambda: cured.live, 1.5)


def test_the_relays_deaf_socket_is_replaced_after_a_power_cut(home, relay):
    home.configure(f"[endpoint main]\nurl = {relay.url()}")
    bridge = home.start()
    first = relay.wait_link()
    first.go_silent()
    bridge.kill()
    home.start()
    assert "calculate" in relay.wait_link(after=first).handshake()
    assert [link.deaf for link in relay.links] == [False, True, False]


def test_a_relay_that_is_merely_quiet_is_not_redialled_over_and_over(home, relay):
    home.configure(f"[endpoint main]\nurl = {relay.url()}")
    home.start()
    relay.wait_link().abort()
    wait_for(lambda: len(relay.links) == 3, "the one further dial that cures deafness")
    stays(lambda: len(relay.attempts) == 3, 2.5)


def test_another_program_on_the_relays_token_is_named(home, make_home, relay):
    endpoint = f"[endpoint main]\nurl = {relay.url()}"
    home.configure(endpoint, "[bridge]\nretry_min = 60")
    home.start()
    relay.wait_link().handshake()
    rival = make_home()
    rival.configure(endpoint)
    rival.start()
    entry = home.bridge.wait_state("main", "retrying")
    assert entry["cause"] == "replaced"
    assert "Another program" in entry["reason"]


def test_stopping_does_not_wait_for_a_silent_peer(connect, home):
    connect().go_silent()
    began = time.monotonic()
    assert home.bridge.stop() == 0
    assert time.monotonic() - began < 10
