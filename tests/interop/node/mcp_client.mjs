// One client on the official TypeScript SDK (1.x or 2.x), driven by the JSON lines of ../mcp_client.py.
// A call may also set "timeoutMs", the SDK's request timeout; one that runs out prints {"timeout": true}.

import { createInterface } from "node:readline";
import { parseArgs } from "node:util";

const sdks = {
  async 1() {
    const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
    const http = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
    const { ErrorCode, McpError } = await import("@modelcontextprotocol/sdk/types.js");
    return {
      Client,
      Transport: http.StreamableHTTPClientTransport,
      ProtocolError: McpError,
      eras: { handshake: {} },
      callTool: (client, params, options) => client.callTool(params, undefined, options),
      // A server can send this code too, but only the SDK's own timer adds the timeout.
      timedOut: (error) => error.code === ErrorCode.RequestTimeout && error.data?.timeout !== undefined,
    };
  },
  async 2() {
    const sdk = await import("@modelcontextprotocol/client");
    return {
      Client: sdk.Client,
      Transport: sdk.StreamableHTTPClientTransport,
      ProtocolError: sdk.ProtocolError,
      eras: { auto: { versionNegotiation: { mode: "auto" } }, handshake: {} },
      callTool: (client, params, options) => client.callTool(params, options),
      timedOut: (error) => error.code === sdk.SdkErrorCode.RequestTimeout,
    };
  },
};

const emit = (message) => console.log(JSON.stringify(message));
const emitProgress = ({ progress, total = null, message = null }) =>
  emit({ progress: { progress, total, message } });

async function listTools(client, params) {
  const { tools, nextCursor: cursor } = await client.listTools(params);
  // An empty string is a real cursor.
  return cursor === undefined ? tools : [...tools, ...(await listTools(client, { cursor }))];
}

async function answer(sdk, client, call) {
  const options = { timeout: call.timeoutMs, onprogress: call.progress ? emitProgress : undefined };
  try {
    return { result: await sdk.callTool(client, { name: call.name, arguments: call.arguments }, options) };
  } catch (error) {
    if (sdk.timedOut(error)) return { timeout: true };
    if (!(error instanceof sdk.ProtocolError)) throw error;
    const { code, message, data = null } = error;
    // 1.x puts this prefix before the server's message.
    return { error: { code, message: message.replace(`MCP error ${code}: `, ""), data } };
  }
}

const text = { type: "string" };
const { values: args, positionals } = parseArgs({
  options: { sdk: text, key: text, session: text, era: text },
  allowPositionals: true,
});
const sdk = await sdks[args.sdk]?.();
const era = sdk?.eras[args.era ?? Object.keys(sdk.eras)[0]];
if (!era || args.key === undefined || positionals.length !== 1) {
  console.error("usage: mcp_client.mjs URL --sdk 1|2 --key KEY [--session ID] [--era handshake|auto (2.x)]");
  process.exit(2);
}

const headers = { Authorization: `Bearer ${args.key}` };
if (args.session) headers["X-Session-Id"] = args.session;
const transport = new sdk.Transport(new URL(positionals[0]), { requestInit: { headers } });
const client = new sdk.Client({ name: "interop", version: "1" }, era);
await client.connect(transport);

const tools = await listTools(client);
emit({
  protocolVersion: transport.protocolVersion,
  tools: tools.map((tool) => tool.name),
  held: tools.filter((tool) => tool._meta?.["dvara/approval_required"] === true).map((tool) => tool.name),
});
for await (const line of createInterface({ input: process.stdin })) {
  emit(await answer(sdk, client, JSON.parse(line)));
}
await client.close();
