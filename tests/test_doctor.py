"""`doctor`: each check, its remedy, and what it must neither contact nor print."""

import datetime
import os
import re
import socket

import pytest

from support import PANEL_TOKEN, Cloud, Response, fake_server, free_port


def line(outcome, subject):
    """The one line about a subject."""
    __tracebackhide__ = True
    found = re.findall(rf"^\S+ +{re.escape(subject)}(?::.*)?$", outcome.out, re.MULTILINE)
    assert len(found) == 1, outcome.out
    return found[0]


def fault(outcome, subject):
    __tracebackhide__ = True
    assert line(outcome, subject).startswith("FAULT"), outcome.out
    return line(outcome, subject)


@pytest.fixture
def services(web):
    """A [services] section in which every URL is a mock's. Its answers are synthetic."""
    web.route("/searxng/search", {"results": [{"title": "北京 天气", "url": web.url("/1"), "content": "北京 天气 晴"}]})
    web.route("/geocoding", {"results": [{"name": "北京", "latitude": 39.9, "longitude": 116.4}]})
    web.route("/forecast", {"current": {"temperature_2m": 20, "weather_code": 0}})
    names = "searxng bing so360 duckduckgo geocoding forecast".split()
    return "[services]\n" + "\n".join(f"{name} = {web.url('/' + name)}" for name in names)


def test_a_sound_home_passes_every_check_and_only_what_is_configured_is_contacted(home, cloud, web, services):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", f"[upstream fake]\ncommand = {fake_server()}", services)
    outcome = home.cli("doctor")
    for subject in ("config", "data", "clock", "TLS roots", "proxy", "panel port", "endpoint main", "upstream fake"):
        assert line(outcome, subject).startswith("ok")
    assert re.search(r"Python 3\.\d+", outcome.out)
    assert re.search(r"\d{4,} / 32768 bytes", line(outcome, "tools of main"))
    assert outcome.out.endswith("No fault found.\n")
    assert (len(cloud.attempts), web.requests, home.processes()) == (1, [], [])


def test_an_empty_home_is_told_to_add_an_endpoint(home):
    assert "add NAME URL" in line(home.cli("doctor"), "config")


def test_online_also_tries_search_and_weather(home, web, services):
    home.configure(services)
    outcome = home.cli("doctor", "--online")
    assert line(outcome, "search_web").startswith("ok") and line(outcome, "get_weather").startswith("ok")
    assert {"/searxng/search", "/geocoding", "/forecast"} <= {request.path for request in web.requests}
    web.routes.clear()
    web.route("/geocoding", Response(status=503))
    outcome = home.cli("doctor", "--online", ok=False)
    assert "503" in fault(outcome, "get_weather")
    assert "404" in fault(outcome, "search_web")


def test_a_running_bridge_is_asked_and_its_token_is_not_dialled_again(home, relay):
    home.configure(f"[endpoint main]\nurl = {relay.url()}")
    home.start()
    link = relay.wait_link()
    link.handshake()
    outcome = home.cli("doctor")
    assert line(outcome, "endpoint main").startswith("ok") and line(outcome, "panel port").startswith("ok")
    assert link.live and len(relay.attempts) == 1


@pytest.mark.parametrize("running", [False, True], ids=["alone", "beside a bridge"])
def test_each_broken_thing_gets_its_cause_and_a_remedy(home, cloud, relay, ca, own, running):
    past = datetime.datetime(2020, 1, 1), datetime.datetime(2020, 2, 1)
    untrusted, outdated = own(Cloud(tls=ca.server())), own(Cloud(tls=ca.server(not_before=past[0], not_after=past[1])))
    port = own(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    cloud.tokens |= {"expired": cloud.mint("expired", -86400), "soon": cloud.mint("soon", 5 * 86400)}
    cloud.refuse("expired")
    relay.refuse()
    urls = {"expired": cloud.url("expired"), "soon": cloud.url("soon"), "relay": relay.url()}
    urls |= {"untrusted": untrusted.url("a"), "outdated": outdated.url("b")}
    urls |= {"down": f"ws://127.0.0.1:{free_port()}/mcp/?token=down-token"}
    home.configure(
        *(f"[endpoint {name}]\nurl = {url}" for name, url in urls.items()),
        "[upstream absent]\ncommand = no-such-program",
        f"[upstream crashing]\ncommand = {fake_server('--fail-while', home.config)}",
        f"[panel]\nlisten = 127.0.0.1:{port}",
    )
    if running:
        home.start().wait_state("crashing", "failed")
    outcome = home.cli("doctor", ok=False)
    assert re.search("expired on.*Copy a new", fault(outcome, "endpoint expired"))
    assert re.search("refused.*Copy a new", fault(outcome, "endpoint relay"))
    assert re.search("^note.*Copy a new", line(outcome, "endpoint soon"))
    assert "ca_file" in fault(outcome, "endpoint untrusted")
    assert "certificate" in fault(outcome, "endpoint outdated")
    assert re.search("refused.*Check", fault(outcome, "endpoint down"))
    assert re.search("no-such-program.*(Install|PATH)", fault(outcome, "upstream absent"))
    assert "told not to start" in fault(outcome, "upstream crashing")
    assert re.search(rf"{port}.*\[panel\] listen", fault(outcome, "panel port"))
    assert outcome.out.endswith("Faults found: 8.\n")


def test_config_mistakes_are_named_with_their_lines(home):
    home.configure(
        "[bridge]\nlangauge = en\n[endpoint a]\nurl = ${UNSET_URL}\n[endpoint b]\nurl = https://127.0.0.1:9/"
    )
    out = home.cli("doctor", ok=False).out
    for pattern in ("line 2.*language", r"line 4.*UNSET_URL.*\.env", "line 6.*wss://"):
        assert re.search("FAULT config: .*" + pattern, out), out


def test_files_that_others_can_read_get_a_chmod(home):
    home.write(".env", "A=b\n").chmod(0o640)
    home.config.chmod(0o644)
    (home.path / "data").mkdir()
    (home.path / "data").chmod(0o755)
    out = home.cli("doctor", ok=False).out
    assert re.findall(r"chmod (\d+) \S*?([\w.]+)$", out, re.M) == [
        ("600", "bridge.ini"),
        ("600", ".env"),
        ("700", "data"),
    ]


def test_a_clock_that_is_behind_a_tokens_issue_is_a_fault(home, cloud):
    cloud.tokens["main"] = cloud.mint("main", expires_in=400 * 86400)
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    assert "NTP" in fault(home.cli("doctor", ok=False), "clock")


def test_missing_tls_roots_name_their_package(home):
    outcome = home.cli("doctor", env={"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": home.cwd}, ok=False)
    assert "ca-bundle" in fault(outcome, "TLS roots")


def test_a_ca_file_that_holds_no_certificate_is_a_fault(home):
    home.write("ca.pem", "not a certificate")
    home.configure("[bridge]\nca_file = ca.pem")
    assert "ca_file" in fault(home.cli("doctor", ok=False), "TLS roots")


@pytest.mark.netns  # The name must not be looked up for real, whatever happens.
def test_a_proxy_that_is_down_is_named_without_its_password(home):
    home.configure("[endpoint main]\nurl = wss://xiaozhi.example/mcp/?token=some-token-value")
    outcome = home.cli("doctor", env={"HTTPS_PROXY": f"http://me:proxy-password@127.0.0.1:{free_port()}"}, ok=False)
    assert "HTTPS_PROXY" in fault(outcome, "proxy")
    assert "proxy" in fault(outcome, "endpoint main").partition(":")[2]
    assert "proxy-password" not in outcome.text


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("_ssl", "python3-openssl"),
        ("asyncio", "python3-asyncio"),
        ("email", "python3-email"),
        ("urllib", "python3-urllib"),
        ("unicodedata", "python3-codecs"),
        ("_codecs_cn", "python3-codecs"),
    ],
)
def test_a_missing_module_is_named_by_its_openwrt_package(home, module, package):
    hide = f"""import sys
class Hide:
    def find_spec(name, path=None, target=None):
        if name == {module!r}:
            raise ModuleNotFoundError(name, name=name)
for name in [name for name in sys.modules if name.split(".")[0] == {module!r}]:
    del sys.modules[name]
sys.meta_path.insert(0, Hide)
"""
    folder = home.write("site/sitecustomize.py", hide).parent
    assert f"opkg install {package}" in home.cli("doctor", env={"PYTHONPATH": folder}, ok=False).text


def test_the_output_is_safe_to_paste(home, cloud, relay, web):
    cloud.refuse()
    web.route("/private_path_secret", lambda request: Response(f"{request.query} {request.headers}", 500))
    script = home.write("talk.sh", 'echo "bad key $API_KEY $1 in $PWD and $HOME" >&2; exit 1')
    home.configure(
        f"[endpoint a]\nurl = {cloud.url()}\n[endpoint b]\nurl = {relay.url()}",
        f"[upstream hosted]\nurl = {web.url('/private_path_secret?key=query-secret')}",
        "header.Authorization = Bearer header-secret",
        f"[upstream local]\ncommand = sh {script} --api-key=argument-secret\nenv.API_KEY = variable-secret",
        f"[endpoint typo]\nurl {cloud.url('typo')}",
    )
    text = home.cli("doctor", ok=False).text
    private = [*cloud.tokens.values(), relay.token(), PANEL_TOKEN, str(home.path), str(home.cwd)]
    private += ["private_path_secret", "query-secret", "header-secret", "argument-secret", "variable-secret"]
    assert [secret for secret in private if secret in text] == [], text
    assert "upstream local" in text


def test_it_speaks_chinese(home, cloud):
    cloud.refuse()
    home.configure(f"[bridge]\nlanguage = zh\n[endpoint 客厅]\nurl = {cloud.url()}")
    outcome = home.cli("doctor", ok=False)
    assert re.match("故障.*令牌被拒绝.*重新复制", line(outcome, "接入点 客厅"))
    assert outcome.out.endswith("发现 1 个故障。\n")


def test_what_is_switched_off_is_noted_and_left_alone(home, cloud):
    home.configure(f"[endpoint a]\nurl = {cloud.url()}\nenabled = no", "[upstream b]\ncommand = absent\nenabled = no")
    outcome = home.cli("doctor")
    assert line(outcome, "endpoint a").startswith("note") and line(outcome, "upstream b").startswith("note")
    assert cloud.attempts == []


def test_a_bridge_can_start_while_it_waits_for_a_slow_upstream(home, cloud):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", f"[upstream slow]\ncommand = {fake_server('--delay', 600)}")
    doctor = home.spawn([*home.command, "doctor"])
    doctor.wait_output("ok +endpoint main")
    home.start().wait_state("main", "ready")
    assert sum(link.live for link in cloud.links) == 1
