"""Upstreams with synthetic tool definitions."""

import json

from .programs import fake_server

PATIENT = "[bridge]\nlist_wait = 30\n"


def upstream(name, *switches, keys=""):
    return f"[upstream {name}]\ncommand = {fake_server('--name', name, '--only', 'none', *switches)}\n{keys}"


def offering(home, name, tools, keys=""):
    """An upstream with these synthetic definitions."""
    return upstream(name, "--tools-file", home.write(f"{name}.json", json.dumps(tools)), keys=keys)


def tool(name, description="A tool.", **schema):
    return {"name": name, "description": description, "inputSchema": {"type": "object", **schema}}


def found(link, query):
    return [json.loads(line) for line in link.ok("find_tools", {"query": query}).splitlines()[1:]]
