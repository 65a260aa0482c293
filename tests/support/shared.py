"""One bridge for all the tests of a module that leave it as they found it."""

import contextlib

from .home import Home
from .xiaozhi import Cloud


@contextlib.contextmanager
def shared_bridge(tmp_path_factory, config):
    """A running bridge, with its cloud as `.cloud`. In the config, {url} is the URL of the cloud's agent "main"."""
    with contextlib.closing(Cloud()) as cloud, contextlib.closing(Home(tmp_path_factory.mktemp("shared"))) as home:
        home.configure(config.replace("{url}", cloud.url()))
        bridge = home.start()
        bridge.cloud = cloud
        bridge.wait_status(lambda status: all(up["state"] != "starting" for up in status["upstreams"]))
        bridge.wait_status(lambda status: all(link["state"] in ("ready", "off") for link in status["links"]))
        yield bridge
