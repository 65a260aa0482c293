"""Speakers on a clock that the test moves, called as a model would call them."""

import re

from .clock import MONDAY, Clock
from .post import endpoint

LEAD = re.compile(r"\A\[(?:Reminder, due |提醒到了：).*\]\n")
NOTICE = re.compile(r"\n\[(?:You have \d+ unread|你有 \d+ 条未读).*\Z")
# What a model writes for the arguments that it has no use for.
BLANKS = {
    "remind": {"content": "", "at": "", "in_seconds": "", "to": "", "msg_id": "", "tool": "", "arguments": {}},
    "send_message": {"to": "", "msg_id": ""},
    "get_current_time": {"timezone": "", "date": ""},
    "add_note": {"list": ""},
    "list_notes": {"list": ""},
    "clear_notes": {"number": "", "content": "", "list": "", "undo": False},
}


def id_in(text):
    return re.search(r"msg_\w+", text)[0]


class Room:
    """One speaker. It fills in blanks, gives answers without news of mail, and follows its link across restarts."""

    def __init__(self, cloud, name):
        self._cloud, self._name, self.link = cloud, name, None

    def connect(self):
        self.link = self._cloud.wait_link(self._name, after=self.link)

    def _say(self, call, tool, arguments):
        text = call(tool, BLANKS.get(tool, {}) | arguments)
        print(f"{self._name}: {tool} {arguments}\n  -> {text}")
        return NOTICE.sub("", LEAD.sub("", text))

    def ok(self, tool, /, **arguments):
        return self._say(self.link.ok, tool, arguments)

    def fails(self, tool, /, **arguments):
        return self._say(self.link.fails, tool, arguments)

    def remind(self, content="", at="", **more):
        return self.ok("remind", content=content, at=at, **more)

    def waiting(self, **query):
        """The lines of its list of reminders, without their ids."""
        return re.findall(r"^.*\[.*", re.sub(r"(; |；)msg_\w+", "", self.ok("remind", action="list", **query)), re.M)

    def mail(self, **arguments):
        """Read new mail, and return the texts."""
        text = self.ok("read_messages", **arguments)
        self.link.ping()  # The receipt is in, so time may pass.
        return re.findall(r"^(?:From |来自).+? \[.*?\]: (.*)$", text, re.M)


class Family:
    def __init__(self, home, cloud):
        self.home, self.clock, self._cloud, self._rooms = home, None, cloud, {}

    def configure(self, *sections, settings="timezone = +08:00", language="en", keys=None):
        """`keys` has further lines for the section of a speaker."""
        speakers = (endpoint(self._cloud, name, (keys or {}).get(name, "")) for name in self._rooms)
        self.home.configure(
            f"[bridge]\nping_interval = 3600\nping_timeout = 3600\nlanguage = {language}\n{settings}",
            *speakers,
            *sections,
        )

    def start(self, *names, config="", now=MONDAY, **options):
        """Run the bridge with these speakers, and return their Rooms."""
        self.clock = Clock(self.home, now)
        self._rooms = {name: Room(self._cloud, name) for name in names}
        self.configure(config, **options)
        self.restart()
        return list(self._rooms.values())

    def restart(self):
        """Run the bridge again, after it has ended."""
        self.home.start(wait=False)
        for room in self._rooms.values():
            room.connect()


def phone(web, name, *keys):
    """A [contact] section, and the list to which the body of each push to it is added."""
    pushes = []

    def take(request):
        pushes.append(request.json())
        return {"id": len(pushes)}

    url = web.route(f"/phone{len(web.routes)}/message", take)
    return "\n".join(
        [f"[contact {name}]", "type = gotify", f"url = {url}", "secret = synthetic-key", *keys, ""]
    ), pushes


def knows_zones(home):
    """Python 3.8 has no zoneinfo, and some hosts have no zones for it."""
    return home.run([*home.command[:-1], "-c", "import zoneinfo; zoneinfo.ZoneInfo('America/New_York')"]).code == 0
