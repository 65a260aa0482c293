"""Plays a conformance scenario through the bridge's own commands: conformance_client.py PYTHON SCRIPT URL."""

import json
import os
import subprocess
import sys
from pathlib import Path

*bridge, url = sys.argv[1:]
Path(bridge[-1]).with_name("bridge.ini").write_text(f"[upstream suite]\nurl = {url}\nstart_timeout = 10\n")


def run(*words, input=""):
    return subprocess.run([*bridge, *words], input=input, stdout=subprocess.PIPE, text=True, check=True).stdout


def example(schema):
    values = {"number": 2, "integer": 2, "string": "example", "boolean": True}
    return {name: values[kind["type"]] for name, kind in schema["properties"].items() if kind.get("type") in values}


def call(name, arguments):
    print(run("call", name, json.dumps(arguments)))


scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
if given := json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls"):
    for each in given:
        call("suite_" + each["name"], each["arguments"])
elif scenario == "json-schema-2020-12-preservation":  # Agents get schemas as written; Xiaozhi gets them simplified.
    reply = run("mcp", "--tools", "suite", input='{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}')
    [focal] = [tool for tool in json.loads(reply)["result"]["tools"] if "2020_12" in tool["name"]]
    call("suite_json_schema_echo", {"schema": focal["inputSchema"]})
else:
    for tool in json.loads(run("tools", "--json"))["tools"]:
        if tool["group"] == "suite" and scenario != "json-schema-ref-no-deref":  # That server only lists.
            call(tool["name"], example(tool["inputSchema"]))
