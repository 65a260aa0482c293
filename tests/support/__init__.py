"""What the tests share. tests/README.md is the guide."""

from .certificates import Authority
from .home import PANEL_TOKEN, Bridge, Home
from .network import free_port, isolated, wait_port
from .processes import Process, alive, clean_env
from .programs import ROOT, SCRIPT, Command, fake_server, need, program
from .proxy import Proxy
from .rpc import Closed, RpcError, StdioClient
from .waiting import stays, wait_for
from .web import Response, WebServer, fetch
from .wine import windows_path
from .xiaozhi import Cloud, Relay

__all__ = [
    "PANEL_TOKEN",
    "ROOT",
    "SCRIPT",
    "Authority",
    "Bridge",
    "Closed",
    "Cloud",
    "Command",
    "Home",
    "Process",
    "Proxy",
    "Relay",
    "Response",
    "RpcError",
    "StdioClient",
    "WebServer",
    "alive",
    "clean_env",
    "fake_server",
    "fetch",
    "free_port",
    "isolated",
    "need",
    "program",
    "stays",
    "wait_for",
    "wait_port",
    "windows_path",
]
