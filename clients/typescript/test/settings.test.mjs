import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, openSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { Freestyle, Ramet, freestyle, readFiles } from "ramet";
import { HOST_PATH, json, serve, setEnv } from "./server.mjs";

const exit = (socket) => socket.send('{"type": "exited", "exitCode": 4}');

function scratch(t) {
  const path = mkdtempSync(join(tmpdir(), "ramet sdk "));
  t.after(() => rmSync(path, { recursive: true }));
  return path;
}

test("each URL variable goes with its own key, and ours comes first", async (t) => {
  const [ours, theirs] = [await serve(t, [json({})]), await serve(t, [json({})])];
  setEnv(t, { FREESTYLE_API_URL: `${theirs.baseUrl}/`, FREESTYLE_API_KEY: "theirs" });
  await freestyle.status();
  await new Ramet({ baseUrl: ours.baseUrl }).status();
  setEnv(t, { RAMET_URL: ours.baseUrl });
  await new Ramet().status();
  setEnv(t, { RAMET_API_KEY: "ours" });
  await new Ramet().status();
  await new Freestyle({ accessToken: "token" }).status();
  const sent = ({ requests }) => requests.map(({ headers }) => [headers.authorization, "x-freestyle-sdk" in headers]);
  assert.deepEqual(sent(theirs), [["Bearer theirs", true]]);
  assert.deepEqual(sent(ours), [
    [undefined, false],
    [undefined, false],
    ["Bearer ours", false],
    ["Bearer token", true],
  ]);
});

test("with no URL it uses the local daemon, however long its path", async (t) => {
  const home = join(scratch(t), "long".repeat(40));
  mkdirSync(home);
  const address = { path: `/proc/self/fd/${openSync(home, "r")}/ramet.sock` };
  const { requests } = await serve(t, [json({ version: "1" }), exit], { address });
  setEnv(t, { RAMET_HOME: home, FREESTYLE_API_KEY: "for-their-hosts" });
  const client = new Freestyle();
  assert.equal((await client.status()).version, "1");
  assert.equal((await client.vms.ref("a").commands.ref("b").follow().next()).value.exitCode, 4);
  assert.equal(requests[0].headers.authorization, undefined);
});

test("with no local daemon it runs ramet to start one, and says why if it cannot", async (t) => {
  const home = scratch(t);
  setEnv(t, { RAMET_HOME: home, PATH: home });
  await assert.rejects(new Ramet().status(), /no daemon runs in .* no ramet on PATH/);
  writeFileSync(join(home, "ramet"), '#!/bin/sh\necho "ramet: $1 failed in $RAMET_HOME" >&2; exit 1', { mode: 0o755 });
  await assert.rejects(new Ramet().status(), { message: `CONNECTION_FAILED: ramet: status failed in ${home}` });
});

test("a self-signed certificate is trusted only if it is given", async (t) => {
  const [key, cert] = [join(scratch(t), "key"), join(scratch(t), "cert")];
  const request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split(" ");
  execFileSync("openssl", [...request, "-keyout", key, "-out", cert], { env: { PATH: HOST_PATH }, stdio: "pipe" });
  const tls = { key: readFileSync(key), cert: readFileSync(cert) };
  const { baseUrl, client, vm } = await serve(t, [json({ version: "1" }), exit], { tls });
  await assert.rejects(client.status(), /self-signed.*RAMET_CA_FILE/);
  await assert.rejects(vm.pty.open(), /self-signed.*RAMET_CA_FILE/);
  setEnv(t, { RAMET_CA_FILE: cert });
  const trusting = new Ramet({ baseUrl });
  assert.equal((await trusting.status()).version, "1");
  assert.equal((await trusting.vms.ref("a").commands.ref("b").follow().next()).value.exitCode, 4);
});

test("a bad setting is refused by name", async () => {
  for (const [options, message] of [
    [{ baseUrl: "localhost:7000" }, /URL must be like/],
    [{ baseUrl: "http://me:secret@localhost" }, /^(?!.*secret).*URL must be like/],
    [{ apiKey: "a\nb" }, /holds a character/],
    [{ accessToken: "" }, /is empty/],
    [{ accessToken: "cut-short" }, /not a token/],
    [{ maxRetries: -1 }, /maxRetries/],
    [{ url: "x" }, /no option "url"/],
  ]) {
    assert.throws(() => new Ramet(options), { message });
  }
  await assert.rejects(new Ramet({ baseUrl: "https://localhost", caFile: "/dev/null/a" }).status(), /certificate file/);
});

test("Freestyle's other services are refused by name", () => {
  assert.throws(() => new Freestyle().git, { name: "UnsupportedOptionError", message: /git/ });
  assert.throws(() => new Freestyle().identities.ref({ identityId: "a" }).permissions.git, /permissions.git/);
});

test("no build names a hosted product's address", () => {
  for (const file of ["node.cjs", "browser.js"]) {
    assert.doesNotMatch(readFileSync(new URL(`../dist/${file}`, import.meta.url), "utf8"), /freestyle\.(sh|it)/);
  }
});

test("readFiles leaves out node_modules", async (t) => {
  const root = scratch(t);
  for (const folder of ["src", "node_modules"]) {
    mkdirSync(join(root, folder));
    writeFileSync(join(root, folder, ".a"), "hi");
  }
  assert.deepEqual(await readFiles(root), [{ path: "src/.a", content: "aGk=", encoding: "base64" }]);
});
