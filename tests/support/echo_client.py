"""Echoes each case of Autobahn's fuzzing server through the bridge's WebSocket class. Usage: echo_client.py URL"""

import asyncio
import os
import sys

from xiaozhi_bridge import BINARY, TEXT, Network, WebSocket, read_config


async def run_cases(server):
    network = Network(read_config(os.getcwd()))

    async def visit(path, on_message):
        socket = await WebSocket.connect(server + path, network, 30)
        await socket.serve(lambda message: on_message(socket, message))

    def echo(socket, message):
        socket.send(*((message.encode(), TEXT) if isinstance(message, str) else (message, BINARY)))

    counts = []
    await visit("/getCaseCount", lambda _, count: counts.append(int(count)))
    for case in range(1, counts[0] + 1):
        await visit(f"/runCase?case={case}&agent=bridge", echo)
    await visit("/updateReports?agent=bridge", echo)


if __name__ == "__main__":
    asyncio.run(run_cases(sys.argv[1]))
