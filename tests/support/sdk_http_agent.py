"""An agent on the official Python SDK, 1.x or 2.x: it waits at /mcp for one task, and completes it.

Arguments: URL TOKEN MODE. It prints the protocol revision and the names of its tools as JSON.
"""

import asyncio
import json
import sys

import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client


async def work(client, version):
    tools = [tool.name for tool in (await client.list_tools()).tools]
    print(json.dumps({"version": version, "tools": tools}), flush=True)
    mail = await client.call_tool("read_messages", {"wait_seconds": 20})
    [task] = json.loads(mail.content[0].text)["messages"]
    reply = {"task_id": task["task_id"], "status": "completed", "message": "Done: " + task["message"]}
    await client.call_tool("reply_task", reply)


async def main(url, token, mode):
    async with create_mcp_http_client({"Authorization": f"Bearer {token}"}) as http:
        transport = streamable_http_client(url, http_client=http)
        if hasattr(mcp, "Client"):
            async with mcp.Client(transport, mode=mode) as client:
                await work(client, client.protocol_version)
        else:
            async with transport as (read, write, _), mcp.ClientSession(read, write) as session:
                await work(session, (await session.initialize()).protocolVersion)


asyncio.run(main(*sys.argv[1:]))
