"""A stdio MCP server with the synthetic tools that the conformance suite's server scenarios call by name."""

import json
import sys

from fake_mcp import PNG

TEXT = {"type": "text", "text": "This is a simple text response for testing."}
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://resource", "mimeType": "text/plain", "text": "Embedded."}}
RESULTS = {
    "test_simple_text": {"content": [TEXT]},
    "test_image_content": {"content": [IMAGE]},
    "test_audio_content": {"content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}]},
    "test_embedded_resource": {"content": [RESOURCE]},
    "test_multiple_content_types": {"content": [TEXT, IMAGE, RESOURCE]},
    "test_error_handling": {"content": [TEXT], "isError": True},
    "test_tool_with_progress": {"content": [TEXT]},
    "test_logging_tool": {"content": [TEXT]},
    "test_streaming_elicitation": {"content": [TEXT]},
    "json_schema_2020_12_tool": {"content": [TEXT]},
}
STRING = {"type": "string"}
RICH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"street": STRING, "city": STRING}}},
    "properties": {"name": STRING, "address": {"$ref": "#/$defs/address"}, "phone": STRING, "email": STRING},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["name"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def result_of(method, params):
    if method == "initialize":
        info = {"name": "conformance-tools", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        schemas = dict.fromkeys(RESULTS, {"type": "object"}) | {"json_schema_2020_12_tool": RICH_SCHEMA}
        return {
            "tools": [{"name": name, "description": "A fixture.", "inputSchema": schemas[name]} for name in RESULTS]
        }
    if method != "tools/call":
        return {}
    token = params.get("_meta", {}).get("progressToken")
    if params["name"] == "test_tool_with_progress" and token is not None:
        for progress in (0, 50, 100):
            send(method="notifications/progress", params={"progressToken": token, "progress": progress, "total": 100})
    return RESULTS[params["name"]]


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            send(id=request["id"], result=result_of(request["method"], request.get("params") or {}))
