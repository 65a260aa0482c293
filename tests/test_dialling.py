"""The way to an endpoint: TLS, IPv6, proxies, DNS, and servers that are not what the URL promised."""

import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from support import Cloud, Response, need, wait_for

QUICK = "[bridge]\nretry_max = 0.2"
PUBLIC_NAME = "api.xiaozhi.example"  # Only the tests' proxy knows it.


def endpoints(**urls):
    return "\n".join(f"[endpoint {name}]\nurl = {url}" for name, url in urls.items())


def failure(bridge, name="main"):
    entry = bridge.wait_state(name, "retrying")
    return entry["cause"], entry["reason"]


def test_ca_file_adds_a_root_and_keeps_the_systems(home, own, ca, tmp_path):
    system = type(ca)(tmp_path / "system.pem")
    ours, theirs = own(Cloud(tls=ca.server())), own(Cloud(tls=system.server()))
    home.write("my-ca.pem", ca.file.read_bytes())
    home.configure("[bridge]\nca_file = my-ca.pem", endpoints(a=ours.url(host="localhost"), b=theirs.url()))
    home.start(env={"SSL_CERT_FILE": system.file})
    assert "calculate" in ours.wait_link().listed
    assert "calculate" in theirs.wait_link().listed


def test_missing_roots_are_named_and_found_once_installed(home, own, ca):
    cloud, store = own(Cloud(tls=ca.server())), home.cwd / "cert.pem"
    home.configure(QUICK, endpoints(main=cloud.url()))
    bridge = home.start(env={"SSL_CERT_FILE": store, "SSL_CERT_DIR": home.cwd / "none", "PYTHONHTTPSVERIFY": 0})
    cause, reason = failure(bridge)
    assert cause == "tls_roots"
    assert "ca-certificates" in reason and "ca-bundle" in reason and "ca_file" in reason
    bridge.wait_status(lambda status: status["links"][0]["dials"] > 5, "further dials")
    assert cloud.attempts == []
    store.write_bytes(ca.file.read_bytes())
    bridge.wait_state("main", "ready")


def test_setting_ca_file_does_not_wait_out_the_backoff(home, own, ca):
    cloud = own(Cloud(tls=ca.server()))
    home.configure(endpoints(main=cloud.url()), "[bridge]\nretry_min = 60")
    assert failure(home.start())[0] == "tls_roots"
    home.configure(endpoints(main=cloud.url()), f"[bridge]\nretry_min = 60\nca_file = {ca.file}")
    assert "calculate" in cloud.wait_link(timeout=10).listed


def test_a_bad_certificate_is_never_accepted_and_its_fault_is_named(home, own, ca):
    now, day = datetime.now(UTC), timedelta(days=1)
    clouds = {
        "early": own(Cloud(tls=ca.server(not_before=now + day, not_after=now + 2 * day))),
        "late": own(Cloud(tls=ca.server(not_before=now - 2 * day, not_after=now - day))),
        "stranger": own(Cloud(tls=ca.server("other.example"))),
    }
    home.configure(QUICK, f"ca_file = {ca.file}", endpoints(**{name: cloud.url() for name, cloud in clouds.items()}))
    bridge = home.start()
    for name, words in (("early", "not yet valid"), ("late", "expired")):
        cause, reason = failure(bridge, name)
        assert cause == "clock"
        assert words in reason and "NTP" in reason
    cause, reason = failure(bridge, "stranger")
    assert cause == "tls"
    assert "mismatch" in reason
    bridge.wait_status(lambda status: all(link["dials"] > 3 for link in status["links"]), "further dials")
    assert [cloud.attempts for cloud in clouds.values()] == [[], [], []]


def test_an_unusable_ca_file_is_named(home, own, ca):
    home.configure("[bridge]\nca_file = absent.pem", endpoints(main=own(Cloud(tls=ca.server())).url()))
    cause, reason = failure(home.start())
    assert cause == "tls_roots"
    assert "ca_file cannot be used" in reason


@pytest.mark.netns
def test_ipv6_works_with_and_without_tls(home, own, ca):
    plain, secure = own(Cloud(host="::1")), own(Cloud(host="::1", tls=ca.server()))
    home.configure(f"[bridge]\nca_file = {ca.file}", endpoints(plain=plain.url(), secure=secure.url()))
    home.start()
    for cloud in (plain, secure):
        assert "calculate" in cloud.wait_link().listed
        assert cloud.attempts[0].headers["Host"] == f"[::1]:{cloud.port}"


def test_a_proxy_is_used_with_its_credentials(home, own, ca, proxy):
    cloud = own(Cloud(tls=ca.server(PUBLIC_NAME)))
    proxy.route(PUBLIC_NAME, cloud.port)
    url = cloud.url(host=PUBLIC_NAME).replace(f":{cloud.port}", "")
    home.configure(f"[bridge]\nca_file = {ca.file}", endpoints(main=url))
    home.start(env={"HTTPS_PROXY": proxy.url})
    assert "calculate" in cloud.wait_link().listed
    assert [(request.method, request.path) for request in proxy.requests] == [("CONNECT", f"{PUBLIC_NAME}:443")]
    assert cloud.attempts[0].headers["Host"] == PUBLIC_NAME
    assert "Proxy-Authorization" not in cloud.attempts[0].headers


def test_a_wrong_proxy_password_is_named_and_can_be_mended_in_dotenv(home, cloud, proxy):
    proxy.route(PUBLIC_NAME, cloud.port)
    home.write(".env", f"HTTPS_PROXY=http://proxy-user:wrong-password@127.0.0.1:{proxy.port}\n")
    home.configure("[bridge]\nretry_min = 60", endpoints(main=cloud.url(host=PUBLIC_NAME)))
    bridge = home.start()
    cause, reason = failure(bridge)
    assert cause == "proxy"
    assert "407" in reason
    assert "wrong-password" not in reason + bridge.output
    home.write(".env", f"HTTPS_PROXY={proxy.url}\n")
    assert "calculate" in cloud.wait_link(timeout=10).listed


def test_a_socks_proxy_is_named_as_unsupported(home, cloud, proxy):
    home.configure(endpoints(main=cloud.url(host=PUBLIC_NAME)))
    cause, reason = failure(home.start(env={"https_proxy": f"socks5://127.0.0.1:{proxy.port}"}))
    assert cause == "proxy"
    assert "must be an HTTP one" in reason


@pytest.mark.netns
def test_loopback_the_lan_and_no_proxy_go_direct(home, own, cloud, proxy):
    subprocess.run([need("ip"), "address", "add", "192.168.77.1/32", "dev", "lo"], check=True)
    lan = own(Cloud(host="192.168.77.1"))
    urls = {"address": cloud.url("a"), "name": cloud.url("b", host="localhost"), "lan": lan.url()}
    home.configure(endpoints(**urls, excepted=cloud.url("c", host=PUBLIC_NAME)))
    bridge = home.start(env={"HTTPS_PROXY": proxy.url, "HTTP_PROXY": proxy.url, "NO_PROXY": "a.test, .xiaozhi.example"})
    for name in urls:
        bridge.wait_state(name, "ready")
    assert failure(bridge, "excepted") == ("dns", f"DNS cannot find {PUBLIC_NAME}. Check the network and the name.")
    assert proxy.requests == []


def test_a_server_that_is_no_websocket_is_named(home, own, web, cloud, ca):
    web.routes["/page"] = "<html>Welcome</html>"
    web.routes["/moved"] = Response(status=302, headers={"Location": "/page"})
    mute, secure = own(socket.create_server(("127.0.0.1", 0))), own(Cloud(tls=ca.server()))
    urls = {
        "page": f"ws://127.0.0.1:{web.port}/page",
        "moved": f"ws://127.0.0.1:{web.port}/moved",
        "mute": f"ws://127.0.0.1:{mute.getsockname()[1]}/",
        "plain": cloud.url().replace("ws:", "wss:"),
        "secure": secure.url().replace("wss:", "ws:"),
    }
    home.configure("[bridge]\nconnect_timeout = 1", endpoints(**urls))
    bridge = home.start()
    assert failure(bridge, "page") == ("server", "The server answered HTTP/1.1 200 OK, not a WebSocket.")
    assert "302" in failure(bridge, "moved")[1]
    assert failure(bridge, "mute")[0] == "timeout"
    for name in ("plain", "secure"):
        assert "wss://" in failure(bridge, name)[1]
    wait_for(lambda: len(web.requests) > 4, "further dials")
