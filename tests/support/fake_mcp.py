"""A stdio MCP server that misbehaves on request. Standard library only: it also runs on 3.8 and under Wine."""

import argparse
import base64
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

JSON_TYPES = {str: "string", int: "integer", float: "number", dict: "object"}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NOISE = b"Fake server starting up!\n42\n[]\n\n"

handlers = {}
writing = threading.Lock()
answers = queue.Queue()


class Refusal(Exception):
    """Becomes a JSON-RPC error: (code, message)."""


def parse_switches():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--name", default="fake", help="in serverInfo, and in the answers of custom tools")
    add("--protocol", help="answer initialize with this revision instead of echoing the client's")
    add("--delay", type=float, default=0, help="seconds to sleep before reading anything")
    add("--fail-while", metavar="FILE", help="exit at once with status 3 while this file exists")
    add("--stubborn", action="store_true", help="outlive SIGTERM and the end of stdin")
    add("--noise", action="store_true", help="print lines that are not messages before each message")
    add("--gbk", action="store_true", help="write stdout and stderr in GBK")
    add("--record", metavar="FILE", help="append each message received, as a line of JSON")
    add("--page-size", type=int, help="list the tools in pages")
    add("--only", metavar="A,B", help="list only these of the standard tools; 'none' lists none")
    add("--many", type=int, default=0, metavar="N", help="add tool_0 to tool_N-1, described in Chinese")
    add("--tool", action="append", default=[], metavar="NAME", help="add a custom tool")
    add("--tools-file", metavar="FILE", help="add the tools in a JSON list, verbatim")
    return parser.parse_args()


def write(data, stream=sys.stdout):
    with writing:
        stream.buffer.write(data)
        stream.buffer.flush()


def send(**message):
    line = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False) + "\n"
    write((NOISE if switches.noise else b"") + line.encode(encoding, "backslashreplace"))


def tool(function):
    """Register a standard tool. Its defaults give the types of its arguments."""
    handlers[function.__name__] = function
    return function


@tool
def echo(text=""):
    """Answer with the text."""
    return text


@tool
def sleep(seconds=1.0, text="awake"):
    """Answer with the text after a while."""
    time.sleep(seconds)
    return text


@tool
def crash(status=1):
    """Exit without answering."""
    os._exit(status)


@tool
def fail(text="it failed"):
    """Answer with isError."""
    return {"content": [{"type": "text", "text": text}], "isError": True}


@tool
def refuse(code=-32000, text="refused"):
    """Answer with a JSON-RPC error."""
    raise Refusal(code, text)


@tool
def big(count=100_000, text="x"):
    """Answer with the text, repeated."""
    return text * count


@tool
def image(text="a picture", padding=0):
    """Answer with a text and a PNG."""
    data = base64.b64encode(base64.b64decode(PNG) + bytes(padding)).decode()
    return {"content": [{"type": "text", "text": text}, {"type": "image", "data": data, "mimeType": "image/png"}]}


@tool
def verbatim(result={}):  # noqa: B006
    """Answer with exactly this result."""
    return result


@tool
def env():
    """Answer with the environment, the working folder and the arguments."""
    return json.dumps({"env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[1:]})


@tool
def pid():
    """Answer with the process id."""
    return str(os.getpid())


@tool
def grandchild():
    """Start a process that sleeps for ten minutes, and answer with its id."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return str(subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], **quiet).pid)


@tool
def spew(stream="stdout", text="x", count=1, end="\n"):
    """Write the text, repeated, to stdout or stderr before answering. A count of -1 never ends."""
    while count < 0:
        write(text.encode(encoding) * 65536, getattr(sys, stream))
    write((text * count + end).encode(encoding), getattr(sys, stream))
    return "done"


@tool
def add_tool(name="added"):
    """Add a custom tool and announce the change."""
    listed.append(custom(name))
    send(method="notifications/tools/list_changed")
    return "added"


@tool
def ask(method="ping"):
    """Send the client a request, and answer with its reply."""
    send(id="asked", method=method, params={})
    return json.dumps(answers.get())


def describe(function):
    defaults = zip(function.__code__.co_varnames, function.__defaults__ or ())
    properties = {name: {"type": JSON_TYPES[type(default)]} for name, default in defaults}
    return custom(function.__name__, function.__doc__, properties)


def custom(name, description="A custom tool.", properties=None):
    properties = {"text": {"type": "string"}} if properties is None else properties
    return {"name": name, "description": description, "inputSchema": {"type": "object", "properties": properties}}


def initial_tools():
    tools = [describe(handlers[name]) for name in handlers if not switches.only or name in switches.only.split(",")]
    tools += [custom(name) for name in switches.tool]
    prose = "可以查询它的状态，也可以调整它的开关、亮度和定时。" * 3
    tools += [custom(f"tool_{number}", f"控制第{number}号设备。{prose}") for number in range(switches.many)]
    if switches.tools_file:
        with open(switches.tools_file, encoding="utf-8") as file:
            tools += json.load(file)
    return tools


def call(name, arguments):
    """A custom tool answers with who was called, and how."""
    if name in handlers:
        result = handlers[name](**arguments)
    elif any(isinstance(entry, dict) and entry.get("name") == name for entry in listed):
        result = json.dumps({"server": switches.name, "tool": name, "arguments": arguments}, ensure_ascii=False)
    else:
        raise Refusal(-32602, f"Unknown tool: {name}")
    return {"content": [{"type": "text", "text": result}]} if isinstance(result, str) else result


def result_of(method, params):
    if method == "initialize":
        return {
            "protocolVersion": switches.protocol or params["protocolVersion"],
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": switches.name, "version": "1"},
        }
    if method == "ping":
        return {}
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        end = start + (switches.page_size or len(listed))
        return {"tools": listed[start:end], **({"nextCursor": str(end)} if end < len(listed) else {})}
    if method == "tools/call":
        return call(params["name"], params.get("arguments") or {})
    raise Refusal(-32601, "Method not found")


def answer(request):
    try:
        send(id=request["id"], result=result_of(request["method"], request.get("params") or {}))
    except Refusal as refusal:
        send(id=request["id"], error=dict(zip(("code", "message"), refusal.args)))
    except TypeError as error:
        send(id=request["id"], error={"code": -32602, "message": str(error)})
    except OSError:
        os._exit(0)  # The client has gone.


def serve():
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if switches.record:
            with open(switches.record, "ab") as record:
                record.write(line)
        if "method" not in message:
            answers.put(message)
        elif "id" in message:
            threading.Thread(target=answer, args=[message], daemon=True).start()


if __name__ == "__main__":
    switches = parse_switches()
    encoding = "gbk" if switches.gbk else "utf-8"
    listed = initial_tools()
    if switches.fail_while and os.path.exists(switches.fail_while):
        write(b"fake server: told not to start\n", sys.stderr)
        sys.exit(3)
    if switches.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if switches.gbk:
        write("服务器已启动\n".encode(encoding), sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(switches.delay)
        serve()
        time.sleep(600 if switches.stubborn else 0)
    os._exit(0)  # Threads may still be writing.
