"""Without lan, web and dev tools reach public addresses only.

The tests with names run in a namespace that has only loopback. The "public" addresses are put on it.
"""

import contextlib
import subprocess
from ipaddress import ip_address

import pytest

from support import Command, Response, WebServer, need
from support.builtin import speaking
from support.programs import bridge_python
from xiaozhi_bridge import is_local_host, is_public, parse_address

REFUSED = "not a public address"
PRIVATE = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.127.255.255 127.0.0.1 127.255.255.254 169.254.0.1 172.16.0.1
    172.31.255.255 192.0.0.9 192.0.0.200 192.0.2.1 192.168.1.1 198.51.100.1 203.0.113.1 224.0.0.1 239.255.255.250
    240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:a00:1 64:ff9b::10.0.0.1
    64:ff9b:1::1 2002:c0a8:101::1 2001::1 2001:db8::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1 ff0e::1"""
PUBLIC = """1.0.0.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.17.255.255
    198.20.0.0 223.255.255.254 2400::1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::1"""


@pytest.mark.parametrize("from_dns", [False, True])
def test_only_addresses_on_the_internet_are_public(from_dns):
    assert [text for text in PRIVATE.split() if is_public(ip_address(text), from_dns)] == []
    assert [text for text in PUBLIC.split() if not is_public(ip_address(text), from_dns)] == []


@pytest.mark.parametrize("text", ["198.18.0.0", "198.19.255.255"])
def test_a_fake_ip_is_public_only_as_the_answer_for_a_name(text):
    assert is_public(ip_address(text), from_dns=True)
    assert not is_public(ip_address(text))


@pytest.mark.parametrize("text", ["127.1", "2130706433", "0x7f.1", "0x7f000001", "0177.0.0.1", "::ffff:7f00:1"])
def test_every_spelling_of_an_address_is_read(text):
    assert parse_address(text) == ip_address("127.0.0.1")
    assert is_local_host(text)


def test_names_are_not_addresses():
    assert parse_address("fe80::1%eth0") == ip_address("fe80::1")
    assert {parse_address(text) for text in ("", "a.example", "1.2.3.4.example", "256.0.0.1", "a\0", "例")} == {None}


def test_local_names_are_known_by_their_spelling():
    local = "localhost localhost. a.localhost nas nas.local router.lan a.home.arpa a.internal 0.0.0.0 ::"
    assert [host for host in local.split() if not is_local_host(host)] == []
    assert [host for host in ("a.example", "localhost.example", "a.plan", "11.0.0.1") if is_local_host(host)] == []


def refused_everywhere(speaker, host, port):
    url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    answers = [speaker.fails("fetch_page", url=url), speaker.fails("http_request", url=url)]
    answers += [speaker.fails("port_check", host=host, port=port), speaker.fails("dns_lookup", domain=host)]
    return all(REFUSED in answer and "enable lan" in answer for answer in answers)


@pytest.mark.e2e
def test_loopback_is_refused_until_lan_is_enabled(tmp_path, web):
    url = web.route("/", "inside")
    with speaking(tmp_path, urls={"forecast": url}) as speaker:  # Being a service's address opens nothing.
        assert refused_everywhere(speaker, "127.0.0.1", web.port)
        assert not web.requests
        speaker.home.cli("enable", "lan")
        assert "inside" in speaker.home.cli("call", "fetch_page", f'{{"url": "{url}"}}', "--as", "main").out
        speaker.home.cli("disable", "lan")
        assert REFUSED in speaker.home.cli("call", "fetch_page", f'{{"url": "{url}"}}', "--as", "main", ok=False).text


# This machine is .1 of each network, and every other address in it answers too.
NETWORKS = ("11.0.0.1/24", "192.168.7.1/24", "198.18.0.1/15")
HOSTS = """127.0.0.1 localhost loopback.example
11.0.0.2 public.example
11.0.0.1 wan.example
192.168.7.2 private.example
198.18.0.9 fake.example
192.168.7.2 both.example
11.0.0.2 both.example
"""


@pytest.fixture
def start(tmp_path):
    """start(settings, env) runs a bridge whose only source of names is HOSTS. For netns tests alone."""
    links = subprocess.check_output([need("ip"), "-oneline", "link", "show", "up"], text=True).splitlines()
    assert len(links) == 1, "this must run in a namespace that has only loopback"
    for network in NETWORKS:
        subprocess.run([need("ip"), "address", "add", network, "dev", "lo"], check=True)
    script = ""
    for name, content in {"hosts": HOSTS, "nsswitch.conf": "hosts: files\n", "host.conf": "multi on\n"}.items():
        (tmp_path / name).write_text(content)
        script += f'mount --bind "$0/{name}" /etc/{name} && '
    python = Command(need("unshare"), "--mount", "sh", "-c", script + 'exec "$@"', tmp_path, bridge_python())
    with contextlib.ExitStack() as stack:
        yield lambda settings="", env=None: stack.enter_context(speaking(tmp_path, settings, python=python, env=env))


@pytest.fixture
def site(start, own):
    """Answers on every address of the namespace, which `start` has vouched for."""
    site = own(WebServer(host="0.0.0.0"))
    site.route("/", "arrived")
    site.route("/go", lambda request: Response(status=302, headers={"Location": request.query["to"]}))
    return site


@pytest.mark.e2e
@pytest.mark.netns
def test_the_address_that_is_connected_to_decides(start, site, own):
    speaker, port = start(), site.port
    for host in (
        *("localhost", "LOCALHOST.", "127.1", "2130706433", "0x7f.0.0.1", "0.0.0.0", "::1", "::ffff:127.0.0.1"),
        *("１２７。０。０。１", "192.168.7.2", "198.18.0.9", "loopback.example", "private.example"),
    ):
        assert refused_everywhere(speaker, host, port), host
    for url in (f"http://public.example@127.0.0.1:{port}/", f"http://wan.example:{port}/"):
        assert REFUSED in speaker.fails("fetch_page", url=url)
    assert not site.requests

    for host in ("public.example", "11.0.0.2", "fake.example"):
        assert speaker.ok("fetch_page", url=f"http://{host}:{port}/") == "arrived"
        assert "is open" in speaker.ok("port_check", host=host, port=port)
    assert "DNS cannot find" in speaker.fails("dns_lookup", domain="unknown.example")

    private = own(WebServer(host="192.168.7.2"))
    assert speaker.ok("dns_lookup", domain="both.example") == "both.example: 11.0.0.2"
    assert "Cannot connect" in speaker.fails("fetch_page", url=f"http://both.example:{private.port}/")
    assert not private.requests


@pytest.mark.e2e
@pytest.mark.netns
def test_each_redirect_is_judged(start, site):
    speaker = start()

    def by_way_of(*hosts):
        return "/go?to=".join(f"http://{host}:{site.port}" for host in hosts) + "/"

    for tool in ("fetch_page", "http_request"):
        for host in ("127.0.0.1", "private.example", "wan.example", "198.18.0.9"):
            assert REFUSED in speaker.fails(tool, url=by_way_of("public.example", "fake.example", host))
    assert {request.path for request in site.requests} == {"/go"}
    assert speaker.ok("fetch_page", url=by_way_of("public.example", "fake.example", "11.0.0.3")) == "arrived"


@pytest.mark.e2e
@pytest.mark.netns
def test_public_sites_are_reached_through_a_proxy_on_loopback(start, site, proxy, ca, own):
    speaker = start(f"ca_file = {ca.file}", {"HTTP_PROXY": proxy.url, "HTTPS_PROXY": proxy.url})
    for host in ("public.example", "fake.example", "known-to-the-proxy.example"):
        proxy.route(host, site.port)
        assert speaker.ok("fetch_page", url=f"http://{host}/") == "arrived"
    secure = own(WebServer(tls=ca.server("fake.example")))
    secure.route("/", "arrived safely")
    proxy.route("fake.example", secure.port)
    assert speaker.ok("fetch_page", url="fake.example") == "arrived safely"
    assert [request.method for request in proxy.requests] == ["GET", "GET", "GET", "CONNECT"]
    assert not any("Proxy-Authorization" in request.headers for request in site.requests + secure.requests)


@pytest.mark.e2e
@pytest.mark.netns
def test_the_proxy_is_never_asked_for_a_private_host(start, site, proxy):
    speaker = start(env={"HTTP_PROXY": proxy.url, "HTTPS_PROXY": proxy.url})
    proxy.route("public.example", site.port)
    assert REFUSED in speaker.fails("fetch_page", url="http://public.example/go?to=http://private.example/")
    assert len(proxy.requests) == 1
    proxy.requests.clear()
    # A proxy may pick either address of a name, and may read the last two as addresses.
    hosts = ("127.0.0.1", "127.1", "nas", "private.example", "both.example", "127.0.0.1.", "127.0.0.%31")
    for host in hosts:
        for scheme in ("http", "https"):
            speaker.fails("fetch_page", url=f"{scheme}://{host}:{site.port}/")
    assert [request.path for request in proxy.requests] == []


@pytest.mark.e2e
@pytest.mark.netns
def test_lan_reaches_private_names_and_addresses(start, site):
    speaker = start("enable = lan")
    for host in ("private.example", "192.168.7.2", "wan.example"):
        assert speaker.ok("fetch_page", url=f"http://{host}:{site.port}/") == "arrived"
    assert speaker.ok("dns_lookup", domain="https://private.example/x") == "private.example: 192.168.7.2"
