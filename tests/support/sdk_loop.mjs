// Two official TypeScript clients pass a task, and print what they saw.
// Usage: sdk_loop.mjs 1.x|legacy|auto COMMAND...   (the agent's name is added to the command)

const [mode, command, ...args] = process.argv.slice(2);
const old = mode === "1.x";
const { Client } = await import(old ? "@modelcontextprotocol/sdk/client/index.js" : "@modelcontextprotocol/client");
const { StdioClientTransport } = await import(
  old ? "@modelcontextprotocol/sdk/client/stdio.js" : "@modelcontextprotocol/client/stdio"
);
const seen = {};

async function connect(name) {
  const client = new Client({ name, version: "1" }, old ? {} : { versionNegotiation: { mode } });
  const transport = new StdioClientTransport({ command, args: [...args, name] });
  if (old) transport.setProtocolVersion = (revision) => (seen.revision = revision);
  await client.connect(transport);
  if (!old) seen.revision = client.getNegotiatedProtocolVersion();
  return client;
}

async function call(client, name, input = {}) {
  const { content, isError } = await client.callTool({ name, arguments: input });
  return isError ? content[0].text : JSON.parse(content[0].text);
}

const codex = await connect("codex");
const qoder = await connect("qoder");
seen.tools = (await qoder.listTools()).tools.map((tool) => tool.name);
await call(codex, "create_task", { to: "qoder", message: "检查 LVGL 初始化" });
seen.given = await call(qoder, "get_messages");
const { task_id } = seen.given.messages[0];
await call(qoder, "reply_task", { task_id, status: "running" });
await call(qoder, "reply_task", { task_id, status: "completed", message: "found it" });
seen.task = await call(codex, "get_task", { task_id });
seen.told = await call(codex, "get_messages");
seen.refusal = await call(codex, "reply_task", { task_id, status: "cancelled" });
await Promise.all([codex.close(), qoder.close()]);
console.log(JSON.stringify(seen));
