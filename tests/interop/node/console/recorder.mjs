// A server for a provider or a webhook to point at.

import { once } from "node:events";
import { createServer } from "node:http";

// Serves on loopback, answers every request with `status`, and keeps their headers.
export async function startRecorder(status) {
  const recorder = { status, requests: [] };
  const server = createServer((request, response) => {
    recorder.requests.push(request.headers);
    response.writeHead(recorder.status, { "content-type": "application/json" }).end("{}");
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  recorder.url = `http://127.0.0.1:${server.address().port}`;
  return recorder;
}
