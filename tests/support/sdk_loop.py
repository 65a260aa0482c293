"""Two official Python clients pass a task, and print what they saw.

Usage: sdk_loop.py 1.x|legacy|auto COMMAND...   (the agent's name is added to the command)
"""

import asyncio
import contextlib
import json
import sys

import mcp

mode, command, *args = sys.argv[1:]


async def connect(stack, name):
    server = mcp.StdioServerParameters(command=command, args=[*args, name])
    if mode != "1.x":
        client = await stack.enter_async_context(mcp.Client(server, mode=mode))
        return client, client.protocol_version
    streams = await stack.enter_async_context(mcp.stdio_client(server))
    client = await stack.enter_async_context(mcp.ClientSession(*streams))
    return client, (await client.initialize()).protocolVersion


async def call(client, tool, **arguments):
    result = (await client.call_tool(tool, arguments)).model_dump(by_alias=True)
    text = result["content"][0]["text"]
    return text if result["isError"] else json.loads(text)


async def main():
    async with contextlib.AsyncExitStack() as stack:
        codex, revision = await connect(stack, "codex")
        qoder, _ = await connect(stack, "qoder")
        seen = {"revision": revision, "tools": [tool.name for tool in (await qoder.list_tools()).tools]}
        await call(codex, "create_task", to="qoder", message="检查 LVGL 初始化")
        seen["given"] = await call(qoder, "get_messages")
        key = seen["given"]["messages"][0]["task_id"]
        await call(qoder, "reply_task", task_id=key, status="running")
        await call(qoder, "reply_task", task_id=key, status="completed", message="found it")
        seen["task"] = await call(codex, "get_task", task_id=key)
        seen["told"] = await call(codex, "get_messages")
        seen["refusal"] = await call(codex, "reply_task", task_id=key, status="cancelled")
    print(json.dumps(seen))


asyncio.run(main())
