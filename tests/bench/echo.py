"""The cheapest honest MCP server: it parses each request and echoes its text.

echo.py stdio [TOOLS [LABEL]]   TOOLS is how many tools to list; LABEL only marks the process
echo.py http                    stateless Streamable HTTP on loopback; prints its port
"""

import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "The text"}}, "required": ["text"]}
ACTIONS = (("turn_on", "打开"), ("turn_off", "关闭"), ("read", "查询"), ("adjust", "调节"), ("schedule", "定时"))
DEVICES = (
    ("light", "灯"),
    ("curtain", "窗帘"),
    ("heater", "暖气"),
    ("fan", "风扇"),
    ("camera", "摄像头"),
    ("lock", "门锁"),
)
RESULT = '{"jsonrpc":"2.0","id":%s,"result":{"content":[{"type":"text","text":%s}],"isError":false}}'
quote = json.encoder.encode_basestring


def catalog(count):
    """`echo`, and as many look-alike tools as make `count`. They all echo."""
    tools = [{"name": "echo", "description": "Returns its text.", "inputSchema": SCHEMA}]
    for number in range(1, count):
        (verb, verb_zh), (device, device_zh) = ACTIONS[number % len(ACTIONS)], DEVICES[number % len(DEVICES)]
        description = (
            f"{verb_zh}{number}号房间的{device_zh}。Will {verb.replace('_', ' ')} the {device} in room {number}."
            " Use it when the user names this room and device; it returns the state that the device then reports."
        )
        tools.append({"name": f"{verb}_{device}_{number}", "description": description, "inputSchema": SCHEMA})
    return tools


def answer(body, tools):
    """The reply to one message, or nothing for a notification."""
    message = json.loads(body.decode())
    if "id" not in message:
        return b""
    number, method = message["id"], message.get("method")
    if method == "tools/call":
        text = quote(message["params"]["arguments"]["text"])
        return (RESULT % (quote(number) if isinstance(number, str) else number, text)).encode()
    if method == "initialize":
        version, info = message["params"]["protocolVersion"], {"name": "echo", "version": "1"}
        outcome = {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}}
    elif method == "tools/list":
        outcome = {"result": {"tools": tools}}
    elif method == "ping":
        outcome = {"result": {}}
    else:
        outcome = {"error": {"code": -32601, "message": "Method not found"}}
    return json.dumps({"jsonrpc": "2.0", "id": number, **outcome}).encode()


def serve_stdio(tools):
    rest = b""
    for data in iter(lambda: os.read(0, 65536), b""):
        *lines, rest = (rest + data).split(b"\n")
        replies = [answer(line, tools) for line in lines if line.strip()]
        sys.stdout.buffer.write(b"".join(reply + b"\n" for reply in replies if reply))
        sys.stdout.buffer.flush()


def answer_http(data, tools):
    """Answer the first request in `data` if it is whole; return the response and what is left."""
    head, blank, rest = data.partition(b"\r\n\r\n")
    length = int(head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r")[0] or 0) if blank else 0
    if not blank or len(rest) < length:
        return b"", data
    if head.startswith(b"POST "):
        body = answer(rest[:length], tools)
        status = b"200 OK\r\nContent-Type: application/json" if body else b"202 Accepted"
    else:
        body, status = b"", b"405 Method Not Allowed\r\nAllow: POST"
    return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body), rest[length:]


def serve_http(tools):
    import select
    import socket

    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
    print(listener.getsockname()[1], flush=True)
    poller, clients = select.epoll(), {}
    poller.register(listener, select.EPOLLIN)
    poller.register(0, select.EPOLLIN)
    while True:
        for descriptor, _ in poller.poll():
            if descriptor == 0:  # Whoever started this server has closed its stdin, or died.
                return
            if descriptor == listener.fileno():
                client, _ = listener.accept()
                clients[client.fileno()] = client, b""
                poller.register(client, select.EPOLLIN)
                continue
            client, held = clients.pop(descriptor)
            try:
                data = client.recv(65536)
                response, held = answer_http(held + data, tools)
                if response:
                    client.sendall(response)
            except OSError:
                data = b""
            if data:
                clients[descriptor] = client, held
            else:
                client.close()


if __name__ == "__main__":
    serve = {"stdio": serve_stdio, "http": serve_http}[sys.argv[1]]
    serve(catalog(int(sys.argv[2]) if len(sys.argv) > 2 else 1))
