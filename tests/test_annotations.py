"""The MCP annotations of the built-ins. Clients decide by them what to run without asking.

Speakers are sent none, and only they have find_tools, call_tool and get_result.
"""

# By readOnlyHint, destructiveHint and openWorldHint.
TOOLS = {
    (True, False, False): """
        read_file list_directory search_files file_info search_status get_system_status get_current_time list_notes
        password_gen unit_convert calculate self_test json_format base64_encode base64_decode url_encode url_decode
        timestamp_convert uuid_gen hash_calc regex_test get_code_env get_task agent_list
    """,
    (True, False, True): "fetch_page search_web get_weather dns_lookup port_check",
    # `codex exec` refuses a tool that changes something, unless it is in this row.
    (False, False, False): """
        add_note qrcode_gen send_message read_messages remind create_task reply_task agent_register get_messages
    """,
    (False, True, False): "write_file edit_file move_file clear_notes",
    (False, True, True): "http_request run_command run_python run_bash run_c",
}
HINTS = "readOnlyHint", "destructiveHint", "openWorldHint"


def test_every_built_in_says_what_it_may_do(home):
    home.configure("[agent codex]\ntools = *\nenable = dev, shell")
    listed = home.mcp("--as", "codex").tools()
    expected = {name: dict(zip(HINTS, hints, strict=True)) for hints, names in TOOLS.items() for name in names.split()}
    assert {name: tool.get("annotations") for name, tool in listed.items()} == expected
