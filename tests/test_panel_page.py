"""The panel's page in headless Chromium. Any script error, CSP violation or outside request fails the test."""

import json
import re
from datetime import date, datetime, timedelta
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from support import PANEL_TOKEN, fake_server, wait_for
from support.family import knows_zones
from support.push import SERVICES, DingTalk
from support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

SCREENS = ("endpoints", "servers", "tools", "mail", "log")
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
SPLIT_WORDS = """() => [...document.querySelectorAll("nav a, button, .badge, h1, header span")].filter((element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return new Set([...range.getClientRects()].map((box) => Math.round(box.bottom / 12))).size > 1
        && range.getBoundingClientRect().height > 30;
}).map((element) => element.textContent)"""


@pytest.fixture
def visit(browser, own):
    """visit(url, **context options) opens a page that is watched until the test ends."""
    complaints = []

    def visit(url, **options):
        page = own(browser.new_context(**{"locale": "en-US", **options})).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append("a script opened an alert"), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and complaints.append(line.text))
        page.on("request", lambda it: urlsplit(it.url).netloc == urlsplit(url).netloc or complaints.append(it.url))
        page.goto(url)
        return page

    yield visit
    assert complaints == []


@pytest.fixture
def panel(home, visit):
    """panel(screen) signs in to the home's running bridge."""

    def panel(screen="endpoints", **options):
        page = visit(f"{home.bridge.panel}?token={PANEL_TOKEN}#{screen}", **options)
        expect(page.locator("nav [aria-current]")).to_have_attribute("href", "#" + screen)
        return page

    return panel


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def press(within, label):
    within.get_by_role("button", name=re.compile(rf"^{label}\b")).click()


def go(page, screen):
    page.click(f"nav a[href='#{screen}']")
    expect(page.locator("nav [aria-current]")).to_have_attribute("href", "#" + screen)


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def try_tool(page, name):
    page.get_by_role("searchbox").fill(name)
    press(page.locator(".item").filter(has=page.get_by_text(name, exact=True)), "Try")
    expect(page.locator("dialog h2")).to_have_text(name)
    return page.locator("dialog")


@pytest.mark.netns  # The default port is the same for everyone.
def test_a_newcomer_opens_the_printed_link_pastes_a_url_and_sees_green(home, cloud, visit):
    home.config.unlink()
    link = home.start(wait=False).wait_output(r"http://127\.0\.0\.1:37246/\?token=\w+")[0]
    page = visit(link, viewport={"width": 390, "height": 844})
    page.get_by_label("Endpoint URL").fill(f" {cloud.url()} ")
    page.keyboard.press("Enter")
    expect(card(page, "xiaozhi-1").locator(".badge.good")).to_have_text("Ready")
    assert cloud.wait_link().ok("calculate", {"expression": "6*7"}).endswith("42")
    assert page.url == "http://127.0.0.1:37246/"
    assert cloud.token() not in page.content()
    expect(page.get_by_label("Endpoint URL")).to_have_value("")

    home.bridge.stop()
    expect(page.locator(".problem")).to_have_text("The bridge does not answer.")
    home.start()
    expect(page.locator(".problem")).to_have_count(0)
    page.reload()
    expect(card(page, "xiaozhi-1").locator(".badge.good")).to_have_text("Ready")


def test_signing_in_takes_the_token_or_the_printed_link_and_a_new_token_signs_out(home, visit):
    page = visit(home.start().panel)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The token is missing or wrong.")
    expect(page.locator("nav a")).to_have_count(0)
    page.get_by_label("Token").fill(PANEL_TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("nav a")).to_have_count(len(SCREENS))

    home.configure("[panel]\nlisten = 127.0.0.1:0\ntoken = another-token-entirely")
    page.get_by_label("Token").fill(home.cli("panel").out.strip())
    page.keyboard.press("Enter")
    expect(page.locator("nav a")).to_have_count(len(SCREENS))


def test_an_endpoint_is_tested_reconnected_renamed_and_removed(home, cloud, connect, panel):
    link = connect()
    link.ok("get_current_time")
    link.fails("calculate", {"expression": "1/0"})
    page = panel()
    expect(card(page, "main")).to_contain_text(re.compile("2 calls · 1 error(?!s)"))
    expect(card(page, "main")).to_contain_text("expires")
    press(page, "Test")
    expect(page.locator("#toast")).to_contain_text("Answered in")
    assert len(cloud.attempts) == 1
    press(page, "Reconnect")
    cloud.wait_link(after=link)

    press(page, "Edit")
    page.locator("dialog [name=user]").fill("admin")
    press(page, "Save")
    expect(page.locator("dialog").get_by_role("alert")).to_contain_text("reserved")
    page.locator("dialog [name=user]").fill("小智A")
    page.locator("dialog [name=new_name]").fill("客厅 / 1?")
    press(page, "Save")
    expect(card(page, "客厅 / 1?")).to_contain_text("User 小智A")

    press(page, "Remove")
    press(page.locator("dialog"), "Remove")
    expect(card(page, "客厅 / 1?")).to_have_count(0)
    assert "[endpoint" not in home.config.read_text()
    wait_for(lambda: not any(link.live for link in cloud.links), "the link to close")


def test_a_bad_url_a_refused_token_and_a_config_mistake_each_show_their_reason(home, cloud, panel):
    cloud.tokens["main"] = cloud.mint("main", expires_in=-86400)
    cloud.refuse()
    home.start()
    page = panel()
    page.get_by_label("Endpoint URL").fill("https://example.invalid/console")
    press(page, "Add")
    expect(page.get_by_role("alert")).to_contain_text("must start with wss://")
    page.get_by_label("Endpoint URL").fill(cloud.url())
    press(page, "Add")
    expect(page.locator(".badge.bad")).to_have_text("Refused")
    expect(card(page, "xiaozhi-1")).to_contain_text("It expired on")
    home.add_config("[upstraem x]")
    expect(page.locator(".problem")).to_contain_text("upstraem")


def test_a_server_is_pasted_fails_with_its_stderr_restarts_and_is_removed(home, panel):
    home.configure("[bridge]\nretry_min = 60")
    blocker = home.write("blocker", "")
    command, *args = fake_server("--only", "echo,pid", "--fail-while", blocker)
    home.start()
    page = panel("servers")
    page.get_by_label("mcpServers").fill('{"mcpServers": {')
    press(page, "Add")
    expect(page.get_by_role("alert")).to_contain_text("Not JSON: line 1")
    page.get_by_label("mcpServers").fill(json.dumps({"mcpServers": {"fake": {"command": command, "args": args}}}))
    press(page, "Add")
    server = card(page, "fake")
    expect(server.locator(".badge")).to_have_text("Failed")
    server.locator("summary").click()
    expect(server.locator("pre")).to_contain_text("told not to start", use_inner_text=True)
    blocker.unlink()
    press(server, "Restart")
    expect(server.locator(".badge")).to_have_text("Ready")
    expect(server).to_contain_text("2 tools")
    press(server, "Remove")
    press(page.locator("dialog"), "Remove")
    expect(server).to_have_count(0)


def test_tools_and_groups_are_searched_and_switched_for_one_endpoint(home, cloud, connect, panel):
    connect(f"[endpoint other]\nurl = {cloud.url('other')}", f"[upstream fake]\ncommand = {fake_server()}")
    page = panel("tools")
    bar = page.locator("progress")
    expect(bar).to_have_attribute("max", "32768")
    before = int(bar.get_attribute("value"))
    page.get_by_role("searchbox").fill("UUID_gen")
    expect(page.locator(".item")).to_have_count(1)
    for name in ("uuid_gen", "files", "fake"):
        page.get_by_role("checkbox", name=re.compile(rf"^{name}\b", re.I)).click()
        expect(page.get_by_role("checkbox", name=re.compile(rf"^{name}\b", re.I))).not_to_be_checked()
    assert int(bar.get_attribute("value")) < before
    switched = {"uuid_gen", "read_file", "fake_echo"}
    wait_for(lambda: not switched & set(cloud.wait_link().listed), "a list without them")
    assert switched <= {tool["name"] for tool in home.cli("tools", "--json", "--as", "other").json()["tools"]}

    page.locator("[name=endpoint]").select_option("other")
    expect(page.get_by_role("checkbox", name="uuid_gen")).to_be_checked()
    page.get_by_role("checkbox", name="shell").click()
    expect(page.locator("#toast")).to_contain_text("run any command")
    wait_for(lambda: "run_command" in cloud.wait_link("other").listed, "the shell tools")
    assert "run_command" not in cloud.wait_link().listed


def start_with_tool(home, schema):
    tools = home.write("tools.json", json.dumps([{"name": "form", "description": "Synthetic.", "inputSchema": schema}]))
    home.configure(f"[upstream fake]\ncommand = {fake_server('--only', 'fail', '--tools-file', tools)}")
    home.start().wait_state("fake", "ready")


def test_the_try_it_form_sends_each_argument_with_the_type_of_its_schema(home, panel):
    kinds = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "unused": "string"}
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    properties |= {"level": {"type": "integer", "enum": [1, 2]}, "code": {"enum": ["1", "2"]}}
    properties |= {"note": {"anyOf": [{"type": "null"}, {"type": "string"}]}}
    start_with_tool(home, {"type": "object", "properties": properties, "required": ["text"]})
    page = panel("tools")
    dialog = try_tool(page, "fake_form")
    expect(dialog.locator("[required]")).to_have_attribute("name", "text")
    for name, value in {"text": "007", "count": "3", "items": "[1,", "note": "hello"}.items():
        dialog.locator(f"[name={name}]").fill(value)
    for name, value in {"flag": "false", "level": "2", "code": "1"}.items():
        dialog.locator(f"[name={name}]").select_option(label=value)
    press(dialog, "Run")
    expect(dialog.get_by_role("alert")).to_contain_text("items:")
    dialog.locator("[name=items]").fill('[1, "二"]')
    press(dialog, "Run")
    expect(dialog.get_by_role("status")).to_contain_text("arguments")
    sent = json.loads(dialog.get_by_role("status").inner_text())["arguments"]
    assert sent == {
        "text": "007",
        "count": 3,
        "flag": False,
        "items": [1, "二"],
        "level": 2,
        "code": "1",
        "note": "hello",
    }

    page.keyboard.press("Escape")
    press(try_tool(page, "fake_fail"), "Run")
    expect(dialog.locator(".bad[role=status]")).to_have_text("it failed")


def test_arguments_may_be_named_like_the_properties_of_a_form(home, panel):
    names = ["append", "action", "submit", "elements", "onsubmit", "length", "requestSubmit"]
    start_with_tool(home, {"type": "object", "properties": {name: {"type": "string"} for name in names}})
    dialog = try_tool(panel("tools"), "fake_form")
    for name in names:
        dialog.locator(f"[name={name}]").fill("x")
    press(dialog, "Run")
    expect(dialog.get_by_role("status")).to_contain_text("arguments")
    assert json.loads(dialog.get_by_role("status").inner_text())["arguments"] == dict.fromkeys(names, "x")


def test_mail_is_sent_as_admin_answered_by_name_and_left_unread(connect, panel):
    link = connect("[agent codex]\ntoken = codex-token-for-the-tests")
    page = panel("mail")
    page.locator("[name=to]").select_option("main")
    page.locator("[name=content]").fill("Dinner at seven")
    press(page, "Send")
    expect(page.locator("#toast")).to_have_text("Sent to main.")
    link.ok("send_message", {"to": "admin", "content": "On my way"})
    link.ok("create_task", {"to": "codex", "message": "Mend the build"})
    expect(card(page, "Mail").locator(".item")).to_contain_text("On my way")
    expect(card(page, "Tasks").locator(".item")).to_contain_text(re.compile("main → codex.*Pending.*Mend the build"))
    page.locator("[name=user]").select_option("main")
    expect(card(page, "Mail").locator(".item")).to_contain_text(re.compile("admin → main.*Unread.*Dinner at seven"))
    assert "Dinner at seven" in link.ok("read_messages")
    expect(card(page, "Mail").locator(".badge")).to_have_text("Read")
    page.locator("[name=box]").select_option(label="Sent")
    expect(card(page, "Mail")).to_contain_text("On my way")


def test_the_log_follows_calls_as_they_come(connect, panel):
    link = connect(f"[upstream fake]\ncommand = {fake_server()}")
    page = panel("log")
    expect(card(page, "Log")).to_contain_text("endpoint main: connected")
    link.ok("fake_sleep", {"seconds": 1})
    link.fails("calculate", {"expression": "1/0"})
    expect(card(page, "Recent calls").locator(".item")).to_have_count(2)
    expect(card(page, "Log")).to_contain_text("call main calculate error")
    assert card(page, "Log").inner_text().count("call main fake_sleep ok") == 1


def test_names_mail_logs_and_output_that_look_like_markup_are_shown_as_text(home, cloud, panel):
    name = "<img src=x><b>&amp;"
    tools = home.write("tools.json", json.dumps([{"name": "odd", "description": MARKUP, "inputSchema": {}}]))
    home.configure(
        f"[endpoint {name}]\nurl = {cloud.url()}",
        f"[upstream <i>up]\nprefix = no\ncommand = {fake_server('--only', 'echo,spew', '--tools-file', tools)}",
    )
    home.start()
    link = cloud.wait_link()
    link.ok("spew", {"stream": "stderr", "text": MARKUP})
    link.ok("send_message", {"to": "admin", "content": MARKUP})
    page = panel()
    for screen, text in zip(SCREENS, (name, MARKUP, MARKUP, MARKUP, name), strict=True):
        go(page, screen)
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("body img, body b")).to_have_count(0)
    go(page, "tools")
    dialog = try_tool(page, "echo")
    dialog.locator("[name=text]").fill(MARKUP)
    press(dialog, "Run")
    expect(dialog.get_by_role("status")).to_have_text(MARKUP)
    page.keyboard.press("Escape")
    expect(try_tool(page, "odd")).to_contain_text(MARKUP)
    expect(page.locator("body img, body b")).to_have_count(0)


def test_the_keyboard_alone_adds_renames_and_tries_and_keeps_its_place(home, cloud, panel):
    home.start()
    page = panel()
    keys = page.keyboard
    tab_to(page, page.get_by_label("Endpoint URL"))
    keys.insert_text(cloud.url())
    keys.press("Enter")
    link = cloud.wait_link()
    edit = page.get_by_role("button", name="Edit")
    tab_to(page, edit)
    link.ok("get_current_time")
    expect(card(page, "xiaozhi-1")).to_contain_text("1 call")
    expect(edit).to_be_focused()
    keys.press("Enter")
    expect(page.locator("dialog [name=new_name]")).to_be_focused()
    keys.press("Control+A")
    keys.type("study")
    keys.press("Enter")
    expect(card(page, "study")).to_be_visible()
    expect(edit).to_be_focused()

    tab_to(page, page.get_by_role("link", name="Tools"))
    keys.press("Enter")
    tab_to(page, page.get_by_role("searchbox"))
    keys.type("base64_encode")
    expect(page.locator(".item")).to_have_count(1)
    box = page.get_by_role("checkbox", name="base64_encode")
    tab_to(page, box)
    for checked in (False, True):
        keys.press("Space")
        expect(box).to_be_checked(checked=checked)
        expect(box).to_be_focused()
    keys.press("Tab")
    keys.press("Enter")
    expect(page.locator("dialog [name=text]")).to_be_focused()
    keys.type("hi")
    tab_to(page, page.get_by_role("button", name="Run"))
    keys.press("Enter")
    expect(page.locator("dialog").get_by_role("status")).to_have_text("aGk=")
    keys.press("Escape")
    expect(page.get_by_role("button", name="Try")).to_be_focused()


def test_language_and_theme_follow_the_browser_until_they_are_chosen(connect, panel):
    connect()
    page = panel(locale="zh-CN", color_scheme="dark")

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    expect(card(page, "main")).to_contain_text("已连接，工具列表已送达。")
    assert brightness() < 60
    page.get_by_role("button", name="English").click()
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(card(page, "main")).to_contain_text("Connected, and the tools are listed.")
    expect(page.locator("html")).to_have_attribute("lang", "en")
    assert brightness() > 200


@pytest.mark.parametrize("locale", ["en-US", "zh-CN"])
def test_every_screen_fits_a_phone_and_labels_its_controls(connect, panel, locale):
    link = connect("user = " + "W" * 30, f"[upstream fake]\ncommand = {fake_server('--tool', 'long' * 14)}")
    link.ok("send_message", {"to": "admin", "content": "x" * 500})
    page = panel(locale=locale, viewport={"width": 390, "height": 844})
    for screen in SCREENS:
        go(page, screen)
        expect(page.locator("main .badge, main .item").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, screen
        assert page.evaluate(SPLIT_WORDS) == [], screen
        assert page.locator("input, select, textarea").evaluate_all("all => all.every((it) => it.labels.length)")


def test_a_contact_is_added_tested_seen_to_fail_and_removed(home, own, connect, panel):
    connect()
    robot = own(DingTalk())
    page = panel("mail", viewport={"width": 390, "height": 844})
    contacts, dialog = card(page, "Contacts"), page.locator("dialog")
    press(contacts, "New contact")
    assert dialog.locator("option").all_text_contents() == ["", *(service.type for service in SERVICES)]
    for label, value in [("Name", "爸爸"), ("robot URL", robot.url()), ("Secret", robot.secret), ("Also gets", "main")]:
        dialog.get_by_label(label).fill(value)
    press(dialog, "Add")
    expect(dialog.get_by_role("alert")).to_contain_text("type")
    dialog.get_by_label("Service").select_option("dingtalk")
    press(dialog, "Add")
    expect(contacts).to_contain_text("follows main")
    press(contacts, "Send a test")
    expect(page.locator("#toast")).to_have_text("The service has taken it.")
    assert len(robot.shown) == 1

    robot.script = [robot.no(310000, MARKUP)] * 2
    home.bridge.http("/api/mail", {"to": "爸爸", "content": "hello"})
    expect(contacts.locator(".bad")).to_contain_text(f"310000 {MARKUP}")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    press(contacts, "Send a test")
    expect(page.locator("#toast")).to_contain_text("310000")
    assert robot.key not in page.content()
    assert robot.secret not in page.content()

    page.locator("[name=to]").select_option("爸爸")
    press(contacts, "Remove")
    press(dialog, "Remove")
    expect(contacts.locator(".item")).to_have_count(0)
    expect(page.locator(".problem")).to_have_count(0)
    assert "[contact" not in home.config.read_text()
    expect(page.locator("[name=to] option")).to_have_text(["main", "all"])


@pytest.mark.parametrize(
    ("machine", "browsers", "config", "recorded"),
    [
        ("UTC", "Asia/Shanghai", "", ["Asia/Shanghai"]),
        ("UTC", "Europe/London", "", ["Europe/London"]),  # They agree for half of the year.
        ("CST-8", "Asia/Shanghai", "", []),
        ("UTC", "UTC", "", []),
        ("UTC", "Asia/Shanghai", "[bridge]\ntimezone = Europe/Paris", ["Europe/Paris"]),
        ("UTC", "Asia/Shanghai", "[endpoint first]\nurl = ws://127.0.0.1:9/?token=x\nenabled = no", []),
    ],
    ids=["differs", "differs in summer", "same", "both UTC", "already set", "not the first"],
)
def test_the_browsers_zone_is_recorded_with_the_first_endpoint(home, cloud, panel, machine, browsers, config, recorded):
    home.configure(config)
    if browsers == "Europe/London" and not knows_zones(home):  # Then only its offset of today can be known.
        recorded = ["+01:00"] * bool(datetime.now(ZoneInfo(browsers)).dst())
    home.start(env={"TZ": machine})
    page = panel(timezone_id=browsers)
    page.get_by_label("Endpoint URL").fill(cloud.url())
    page.keyboard.press("Enter")
    cloud.wait_link()
    assert re.findall(r"^timezone = (.*)", home.config.read_text(), re.MULTILINE) == recorded


@pytest.mark.parametrize("zone", ["Asia/Shanghai", "America/New_York", "+05:30", ""])
def test_times_on_the_page_are_the_bridges_and_not_the_browsers(connect, panel, zone):
    link = connect(f"[bridge]\ntimezone = {zone}", env={"TZ": "JST-9"})
    for days in (60, 240):  # One of them is in summer time.
        link.ok("remind", {"content": f"in {days} days", "at": f"{date.today() + timedelta(days)} 07:30"})
    page = panel("mail", timezone_id="America/Los_Angeles")
    page.get_by_label("User").select_option("main")
    expect(card(page, "Mail").locator(".item")).to_contain_text(["07:30", "07:30"])
