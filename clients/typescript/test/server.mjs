// A loopback server that stands where a daemon would, for the tests of what the SDK sends and how it takes replies.
import { once } from "node:events";
import { createServer } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { text } from "node:stream/consumers";
import { Ramet } from "ramet";
import { WebSocketServer } from "ws";

for (const name of Object.keys(process.env)) {
  if (/^(RAMET|FREESTYLE)_/.test(name) && name !== "RAMET_TEST_ALL") delete process.env[name];
}
export const HOST_PATH = process.env.PATH;
// No test may find, or start, a daemon of whoever runs it.
process.env.RAMET_HOME = "/dev/null/ramet";
process.env.PATH = "/dev/null";

export const json =
  (value, status = 200) =>
  (reply) =>
    reply.writeHead(status).end(JSON.stringify(value));
export const failure = (status, code, message = "why") => json({ code, message }, status);
export const hangUp = (reply) => reply.destroy();
export const lines =
  (...values) =>
  (reply) =>
    reply.end(values.map((value) => `${JSON.stringify(value)}\n`).join(""));

/** Each answer is for one request or WebSocket, in order, and the last is for all that follow. */
export async function serve(test, answers, { address = { port: 0, host: "127.0.0.1" }, tls } = {}) {
  const requests = [];
  const answer = (to, { method, url, headers }, body) => {
    const request = { method, url, headers, body: body ? JSON.parse(body) : undefined };
    answers[Math.min(requests.push(request), answers.length) - 1](to, request);
  };
  const server = tls ? createTlsServer(tls) : createServer();
  server.on("request", async (request, reply) => answer(reply, request, await text(request)));
  const sockets = new WebSocketServer({ server }).on("connection", answer);
  await once(server.listen(address), "listening");
  test.after(() => {
    for (const socket of sockets.clients) socket.terminate();
    server.close().closeAllConnections();
  });
  if (address.path) return { requests };
  const baseUrl = `${tls ? "https" : "http"}://127.0.0.1:${server.address().port}`;
  const client = new Ramet({ baseUrl, apiKey: "key", retryDelayMs: 1 });
  return { requests, baseUrl, client, vm: client.vms.ref("vm-1") };
}

export function setEnv(test, variables) {
  for (const [name, value] of Object.entries(variables)) {
    const old = process.env[name];
    process.env[name] = value;
    test.after(() => (old === undefined ? delete process.env[name] : (process.env[name] = old)));
  }
}
