"""A newcomer's slips get the meant result, or a message that names the remedy."""

import pytest

from support.post import endpoint, heard, send, start_speakers


def test_a_section_that_is_pasted_again_is_one_section(home, cloud):
    home.configure(endpoint(cloud, "study"), "[bridge]\nlanguage = en", "[endpoint study]\nuser = Ann", "[bridge]")
    assert "Ann" in home.cli("list").out
    home.cli("user", "study", "Bea")
    assert "Bea" in home.cli("list").out
    home.cli("remove", "study")
    assert "study" not in home.config.read_text() and "Bea" not in home.config.read_text()


@pytest.mark.parametrize(("line", "advice"), [("city = 杭州", "under [bridge]"), ("HTTPS_PROXY = x", "in .env")])
def test_a_line_in_the_wrong_section_is_named_and_costs_no_endpoint(home, cloud, line, advice):
    home.configure(endpoint(cloud, "study", line))
    listed = home.cli("list", ok=False)
    assert "study" in listed.out and advice in listed.err


def test_a_comment_after_a_value_is_named(home):
    home.configure("[bridge]\nlanguage = en ; English")
    assert "A comment needs a line of its own" in home.cli("list", ok=False).err


def test_a_room_reaches_its_speaker(home, cloud):
    ann, _, study = start_speakers(home, cloud, "ann", "bob", "书房", config="user = 小智B")
    send(ann, "书房", "dinner")
    assert heard(study) == [("ann", "dinner")]


@pytest.mark.parametrize(("token", "advice"), [("你的令牌", "not a real token"), ("eyJhbG...", "cut short")])
def test_an_example_token_is_refused(home, token, advice):
    assert advice in home.cli("add", "a", f"ws://127.0.0.1:9/mcp/?token={token}", ok=False).err


def test_a_mistyped_files_root_is_not_made(home, tmp_path):
    home.configure(f"[bridge]\nfiles_root = {tmp_path / 'Docments'}")
    assert "does not exist" in home.cli("call", "list_directory", ok=False).err
    assert not (tmp_path / "Docments").exists()


def test_an_unset_panel_token_is_named_and_env_does_not_grow(home):
    home.configure("[panel]\ntoken = ${MINE}")
    for _ in range(2):
        assert "MINE is not set" in home.cli("panel", ok=False).err
    assert (home.path / ".env").read_text().count("PANEL_TOKEN") == 1


def test_doctor_finds_what_would_fail_only_later(home, cloud):
    home.configure(
        endpoint(cloud, "hall", "user = Ann"),
        "[agent a]\nworker = no-such-program\naccept_from = hall",
        "[tool t]\ncommand = true\ncwd = no-such-folder",
    )
    home.write("bridge.ini.txt", "")
    said = home.cli("doctor", ok=False).out
    assert "FAULT [agent a] worker: no-such-program cannot be run" in said
    assert "FAULT [tool t] cwd" in said
    assert "note  [agent a] accept_from" in said
    assert "Rename it to bridge.ini" in said


def test_only_real_secrets_are_struck_from_results(home):
    home.configure(
        "[upstream u]\nenabled = no\ncommand = npx keycloak-mcp server --key hunter22-of-mine\nenv.MAX_TOKENS = 100000"
    )
    assert home.cli("call", "url_decode", "text=server 1000000 hunter22-of-mine").out == "server 1000000 ***\n"


def test_a_secret_named_like_a_common_variable_reaches_no_child(home):
    home.configure("[tool env]\ncommand = env")
    secrets = dict.fromkeys(["USER_PASSWORD", "TEMPORAL_API_KEY", "SYSTEM_ACCESSTOKEN"], "abc")
    names = {line.partition("=")[0] for line in home.cli("call", "env", env={**secrets, "USER": "ann"}).out.split("\n")}
    assert "USER" in names and names.isdisjoint(secrets)
