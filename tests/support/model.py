"""A scripted model on loopback, and the real Codex CLI and Claude Code set up to use it.

The CLIs may call home, so a test that runs one has the `netns` marker.
"""

import itertools
import json
import os
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from .network import INSIDE
from .programs import PATH, need
from .waiting import PATIENCE, wait_for
from .web import Response, WebServer

KEY = "model-key-for-the-tests"
RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")


@dataclass
class Say:
    text: str


@dataclass
class Write:
    """Create a file. A relative path is in the CLI's folder."""

    path: object
    text: str


@dataclass
class Edit:
    """Replace one whole line of a file."""

    path: object
    old: str
    new: str


@dataclass
class Shell:
    command: str


@dataclass
class Mcp:
    server: str
    tool: str
    arguments: dict = field(default_factory=dict)


@dataclass
class Tool:
    """Call one of the CLI's own tools. A str is the input of a free-form tool of Codex."""

    name: str
    arguments: object


@dataclass
class Hang:
    """Answer nothing until Model.release(), and then take the next step."""


@dataclass
class Fail:
    """An HTTP error. It also answers every retry, until the next Model.script()."""

    status: int
    message: str = "the model is out of order"


class Model(WebServer):
    """Speaks OpenAI's Responses API and Anthropic's Messages API. Each request takes the script's next step."""

    def __init__(self):
        super().__init__()
        self.asked = []  # The JSON of each request that took a step. `requests` has all the others too.
        self._steps, self._ids, self._released = deque(), itertools.count(1), threading.Semaphore(0)
        self.route("/v1/responses", lambda request: self._answer(request, responses_events))
        self.route("/v1/messages", lambda request: self._answer(request, messages_events))

    def script(self, *steps):
        """Replace what is left of the script. A str is a Say, which ends the CLI's turn; so does the script's end."""
        self._steps = deque(Say(step) if isinstance(step, str) else step for step in steps)

    def release(self):
        self._released.release()

    def wait_asked(self, count=1, timeout=PATIENCE):
        wait_for(lambda: len(self.asked) >= count, f"{count} requests to the model", timeout)

    @property
    def conversation(self):
        """The messages of the latest request as one string, to look for words in."""
        return json.dumps(self._messages(), ensure_ascii=False)

    @property
    def results(self):
        """The tool results in the latest request, oldest first, as strings."""
        blocks = [block for message in self._messages() for block in [message, *listed(message.get("content"))]]
        found = [block.get("output", block.get("content")) for block in blocks if block.get("type") in RESULTS]
        return [it if isinstance(it, str) else "\n".join(part.get("text", "") for part in listed(it)) for it in found]

    def close(self):
        self._steps.clear()
        self._released.release(100)
        super().close()

    def _messages(self):
        return self.asked[-1].get("input") or self.asked[-1]["messages"]

    def _take(self):
        if not self._steps:
            return Say("The script has ended.")
        return self._steps[0] if isinstance(self._steps[0], Fail) else self._steps.popleft()

    def _answer(self, request, events):
        if request.method != "POST":  # Codex's built-in provider tries a WebSocket first.
            return Response(status=426)
        step = self._take()
        self.asked.append(request.json())
        while isinstance(step, Hang):
            self._released.acquire()
            step = self._take()
        if isinstance(step, Fail):
            return Response({"type": "error", "error": {"type": "api_error", "message": step.message}}, step.status)
        if events is messages_events and isinstance(step, Edit):  # Claude Code edits only a file that it has read.
            self._steps.appendleft(
                Tool("Edit", {"file_path": str(step.path), "old_string": step.old, "new_string": step.new})
            )
            step = Tool("Read", {"file_path": str(step.path)})
        stream = (f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in events(step, next(self._ids)))
        return Response("".join(stream).encode(), headers={"Content-Type": "text/event-stream"})


def listed(content):
    return content if isinstance(content, list) else []


def patch(*lines):
    return Tool("apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""]))


def responses_item(step):
    match step:
        case Say(text):
            return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        case Write(path, text):
            return responses_item(patch(f"*** Add File: {path}", *(f"+{line}" for line in text.splitlines())))
        case Edit(path, old, new):
            return responses_item(patch(f"*** Update File: {path}", "@@", f"-{old}", f"+{new}"))
        case Shell(command):
            return responses_item(Tool("exec_command", {"cmd": command, "login": False}))
        case Mcp(server, tool, arguments):
            return responses_item(Tool(tool, arguments)) | {"namespace": f"mcp__{server}"}
        case Tool(name, str(text)):
            return {"type": "custom_tool_call", "name": name, "input": text}
        case Tool(name, arguments):
            return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def responses_events(step, number):
    item = responses_item(step) | ({"id": f"msg_{number}"} if isinstance(step, Say) else {"call_id": f"call_{number}"})
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    yield {"type": "response.created", "response": {"id": f"resp_{number}"}}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}}


def messages_events(step, number):
    match step:
        case Write(path, text):
            step = Tool("Write", {"file_path": str(path), "content": text})
        case Shell(command):
            step = Tool("Bash", {"command": command})
        case Mcp(server, tool, arguments):
            step = Tool(f"mcp__{server}__{tool}", arguments)
    if isinstance(step, Say):
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": step.text}, "end_turn"
    else:
        block, stop = {"type": "tool_use", "id": f"toolu_{number}", "name": step.name, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "mock", "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


@dataclass
class Cli:
    name: str
    project: Path  # An empty folder to work in, which is no git repository.
    env: dict  # What it needs beyond the home's own environment: its key.

    @property
    def env_lines(self):
        """For its [agent] section."""
        return "\n".join(f"env.{name} = {value}" for name, value in self.env.items())


def install(home, name, config_file, config, env):
    assert INSIDE in os.environ, "a test with a real CLI needs the netns marker"
    programs, project, file = home.cwd / "bin", home.cwd / "project", home.cwd / config_file
    for folder in programs, project, file.parent:
        folder.mkdir(exist_ok=True)
    file.write_text(config)
    (programs / name).unlink(missing_ok=True)
    (programs / name).symlink_to(need(name))
    home.env["PATH"] = f"{programs}{os.pathsep}{PATH}"
    return Cli(name, project, env)


# Newer models get their tools only through a JavaScript sandbox.
CODEX_CONFIG = """\
model = "gpt-5.5"
model_provider = "mock"
chatgpt_base_url = "{url}"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false
features.remote_plugin = false
model_providers.mock.name = "mock"
model_providers.mock.base_url = "{url}v1"
model_providers.mock.requires_openai_auth = true
model_providers.mock.request_max_retries = 0
model_providers.mock.stream_max_retries = 0
"""


def set_up_codex(home, model, config=""):
    """Put `codex` on the home's PATH. `config` is more of config.toml, and may begin with top-level keys."""
    need("node")
    config = CODEX_CONFIG.format(url=model.url()) + config
    return install(home, "codex", ".codex/config.toml", config, {"CODEX_API_KEY": KEY})


def set_up_claude(home, model, settings=None):
    """Put `claude` on the home's PATH. `settings` is more of settings.json."""
    settings = settings or {}
    env = {
        "ANTHROPIC_BASE_URL": model.url(""),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "DISABLE_AUTOUPDATER": "1",
    }
    config = json.dumps(settings | {"env": env | settings.get("env", {})})
    return install(home, "claude", ".claude/settings.json", config, {"ANTHROPIC_API_KEY": KEY})
