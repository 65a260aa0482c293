"""The main job, from a folder that holds only the script: real MCP servers for two speakers."""

import json

from support import Cloud, free_port, program, wait_for


def test_add_and_run_serve_real_servers_to_two_endpoints(home, own, ca, relay):
    cloud = own(Cloud(tls=ca.server()))
    home.config.unlink()
    assert [path.name for path in home.path.iterdir()] == ["xiaozhi_bridge.py"]

    home.cli("add", "客厅", cloud.url(), "小智A")
    home.cli("add", "书房", relay.url(), "小智B")
    home.add_config(f"""
        [panel]
        listen = 127.0.0.1:{free_port()}

        [upstream memory]
        command = {program("server-memory")}
        env.MEMORY_FILE_PATH = {home.path / "memory.jsonl"}

        [upstream time]
        command = {program("mcp-server-time")}
    """)
    bridge = home.start(env={"SSL_CERT_FILE": ca.file})
    bridge.wait_state("memory", "ready", timeout=60)
    bridge.wait_state("time", "ready", timeout=60)

    wanted = {"memory_create_entities", "memory_read_graph", "time_convert_time"}
    wait_for(lambda: wanted <= set(cloud.wait_link().listed), "the cloud to have the tools")
    living_room, study = cloud.wait_link(), relay.wait_link()
    assert wanted <= set(study.handshake())

    cat = {"name": "咪咪", "entityType": "猫", "observations": ["喜欢鱼"]}
    living_room.ok("memory_create_entities", {"entities": [cat]})
    assert json.loads(study.ok("memory_read_graph"))["entities"] == [cat]
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Shanghai"}
    for link in (living_room, study):
        assert link.call("time_convert_time", noon).json()["target"]["datetime"].endswith("T20:00:00+08:00")

    status = home.status()
    assert [(link["user"], link["state"]) for link in status["links"]] == [("小智A", "ready"), ("小智B", "ready")]
    assert sorted(bridge.descendants()) == sorted(upstream["pid"] for upstream in status["upstreams"])

    home.cli("stop")
    assert bridge.wait() == 0
    assert (living_room.close_code, study.close_code) == (1000, 1000)
    assert home.processes() == []
    assert list(home.cwd.iterdir()) == []
