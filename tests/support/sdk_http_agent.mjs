// sdk_http_agent.py on the official TypeScript SDK. Arguments: NODE_MODULES MAJOR URL TOKEN MODE.
import { createRequire } from "node:module";

const [modules, major, url, token, mode] = process.argv.slice(2);
const require = createRequire(modules + "/");
const { Client, StreamableHTTPClientTransport } = major === "2" ? require("@modelcontextprotocol/client") : {
  ...require("@modelcontextprotocol/sdk/client/index.js"),
  ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
};

const requestInit = { headers: { Authorization: `Bearer ${token}` } };
const transport = new StreamableHTTPClientTransport(new URL(url), { requestInit });
const client = new Client({ name: "tests", version: "1" }, { versionNegotiation: { mode } });
client.onerror = (error) => (console.error(error), process.exit(1));
await client.connect(transport);
const tools = (await client.listTools()).tools.map((tool) => tool.name);
console.log(JSON.stringify({ version: transport.protocolVersion, tools }));
const mail = await client.callTool({ name: "read_messages", arguments: { wait_seconds: 20 } });
const [{ task_id, message }] = JSON.parse(mail.content[0].text).messages;
await client.callTool({ name: "reply_task", arguments: { task_id, status: "completed", message: "Done: " + message } });
await client.close();
