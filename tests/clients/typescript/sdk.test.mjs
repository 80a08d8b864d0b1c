// What our package has beyond Freestyle's, with real guests.
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { test } from "node:test";
import * as theirs from "freestyle";
import * as sdk from "ramet";
import { ALL, SMALL, Screen, create, sh, until } from "./support.mjs";

const { Ramet, VmGoneError, VmSpec, ramet } = sdk;

/** A way to the daemon that can be cut. */
async function relay(t) {
  const { hostname, port } = new URL(process.env.RAMET_URL);
  const open = new Set();
  const way = { cut: () => open.forEach((socket) => socket.destroy()), losesNextReply: false };
  const server = createServer((client) => {
    const daemon = connect(Number(port), hostname);
    for (const [one, other] of [
      [client, daemon],
      [daemon, client],
    ]) {
      open.add(one.on("error", () => {}).on("close", () => other.destroy()));
    }
    client.pipe(daemon).on("data", (bytes) => {
      if (way.losesNextReply) way.cut();
      else client.write(bytes);
      way.losesNextReply = false;
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close() && way.cut());
  return Object.assign(way, { client: new Ramet({ baseUrl: `http://127.0.0.1:${server.address().port}` }) });
}

test("a create, a command and a fork whose replies are lost each happen once", async (t) => {
  const way = await relay(t);
  const labels = { lost: crypto.randomUUID() };
  const lose = (request) => ((way.losesNextReply = true), request());
  const { vm } = await lose(() => way.client.vms.create({ spec: SMALL, labels, logger() {} }));
  assert.equal(await lose(() => sh(vm, "echo ran >>/log; cat /log")), "ran");
  const { vm: child } = await lose(() => vm.fork());
  const { vms } = await ramet.vms.list({ labels });
  await Promise.all(vms.map(({ id }) => ramet.vms.delete(id)));
  assert.deepEqual(vms.map(({ id }) => id).sort(), [vm.vmId, child.vmId].sort());
});

test("a command is followed through a cut and two suspends with nothing twice", async (t) => {
  const [way, vm] = [await relay(t), await create(t, ramet, SMALL)];
  const script = "for n in 1 2 3 4; do echo $n >&$((n % 2 + 1)); until [ -e /$n ]; do sleep 0.3; done; done; exit 5";
  const command = await way.client.vms.ref(vm.vmId).commands.start(script);
  const seen = [];
  const follow = async (options) => {
    for await (const { stream, text } of command.follow(options)) {
      seen.push(`${stream} ${text.trim()}`);
      if (seen.length === 1) way.cut();
      if (seen.length === 2 || seen.length === 3) await vm.suspend();
      if (seen.length !== 2) await vm.fs.writeTextFile(`/${seen.length}`, "");
    }
  };
  await assert.rejects(follow(), VmGoneError);
  assert.equal((await vm.getInfo()).state, "suspended");
  assert.equal((await command.output()).exitCode, null);
  await vm.fs.writeTextFile("/2", "");
  await follow({ wake: true });
  assert.deepEqual(seen, ["stderr 1", "stdout 2", "stderr 3", "stdout 4"]);
  const { exitCode, stdout } = await vm.commands.ref(command.id).wait();
  assert.deepEqual([exitCode, stdout], [5, "2\n4\n"]);
});

test("a late follower is told what it missed, and a command can be killed", async (t) => {
  const vm = await create(t, ramet, SMALL);
  const loud = await vm.commands.start(["head", "-c", "1500000", "/dev/zero"]);
  await loud.wait();
  let [read, missed] = [0, 0];
  for await (const { data, missedBytes } of loud.follow()) [read, missed] = [read + data.length, missed + missedBytes];
  assert.deepEqual([read + missed, missed > 0], [1_500_000, true]);

  const sleeper = await vm.commands.start(["sleep", "1000"]);
  await sleeper.kill();
  assert.equal((await sleeper.wait()).exitCode, 143);
  assert.ok((await vm.commands.list()).some(({ id }) => id === sleeper.id));
  await assert.rejects(vm.commands.ref("none").wait(), sdk.NotFoundError);
});

test("a terminal outlasts a cut and a suspend, and ends with its token", async (t) => {
  const [way, vm, before, after] = [await relay(t), await create(t, ramet, SMALL), new Screen(), new Screen()];
  let isBack = false;
  const options = { onData: before.onData, onReconnect: () => (isBack = true) };
  const session = await way.client.vms.ref(vm.vmId).pty.open(options);
  session.write("kept=$((6 * 7)); echo first $kept\n");
  await before.shows("first 42");
  way.cut();
  await until(() => isBack);
  session.resize({ cols: 99, rows: 31 });
  session.write("stty size\n");
  await before.shows("31 99");
  assert.equal(before.text.split("first 42").length, 2);
  await vm.suspend();
  await assert.rejects(session.closed, VmGoneError);

  const { token, tokenId } = await ramet.tokens.create({ vms: [vm.vmId] });
  const { pty } = new Ramet({ accessToken: token }).vms.ref(vm.vmId);
  const joined = await pty.attach({ sessionId: session.sessionId, onData: after.onData });
  joined.write("echo second $kept\n");
  await after.shows("second 42");
  assert.match(after.text, /first 42/);
  await ramet.tokens.revoke(tokenId);
  await assert.rejects(joined.closed, sdk.UnauthorizedError);
  await assert.rejects(pty.open(), sdk.UnauthorizedError);
  await vm.pty.close({ sessionId: session.sessionId });
  assert.ok((await vm.pty.list()).sessions.every(({ running }) => !running));
});

test("a VM is found by its name, changed, and reached at a published port", async (t) => {
  const name = `sdk-${crypto.randomUUID()}`;
  const { vmId } = await create(t, ramet, { spec: SMALL, name });
  await assert.rejects(ramet.vms.create({ spec: SMALL, name }), sdk.NameTakenError);
  const { vm } = await ramet.vms.get(name);
  assert.equal(vm.vmId, vmId);
  assert.deepEqual((await vm.update({ labels: { a: "b" } })).labels, { a: "b" });
  await sh(vm, "echo served >/tmp/index.html; httpd -p 8000 -h /tmp");
  assert.equal(await (await fetch((await vm.publish(8000)).url)).text(), "served\n");
  assert.deepEqual((await vm.unpublish(8000)).ports, []);
  await sh(vm, "echo on the console >/dev/console");
  await until(async () => (await vm.logs()).includes("on the console"));
  await assert.rejects(ramet.vms.get("snapshots"), sdk.VmNotFoundError);
  await assert.rejects(vm.exec("true", { cwd: "/" }), { name: "UnsupportedOptionError", message: /cwd/ });
});

test("a failed build has its output", async () => {
  const spec = new VmSpec(SMALL).snapshot().setup("echo $((6 * 7)) went wrong; false");
  const logged = [];
  await assert.rejects(ramet.vms.create({ spec, logger: (line) => logged.push(line) }), sdk.BuildFailedError);
  assert.ok(logged.includes("42 went wrong"), logged.join("\n"));
});

test("a runtime that is made of Freestyle's classes works in our spec", async (t) => {
  class VmForeign extends theirs.VmWith {
    configureSnapshotSpec(spec) {
      return this.composeSpecs(spec, new theirs.VmSpec({ additionalFiles: { "/foreign": { content: "here" } } }));
    }

    createInstance = () => new theirs.VmWithInstance();
  }
  const spec = new VmSpec(SMALL).snapshot().env({ OURS: "kept" }).snapshot().with(new VmForeign());
  const vm = await create(t, ramet, spec);
  assert.equal(await sh(vm.foreign.vm, "echo $OURS $(cat /foreign)"), "kept here");
});

test("snapshots are listed by label, and inspected", async (t) => {
  const labels = { listed: crypto.randomUUID() };
  const { id } = await ramet.vms.snapshots.create({ spec: SMALL, labels });
  t.after(() => ramet.vms.snapshots.delete(id));
  assert.deepEqual(
    (await ramet.vms.snapshots.list({ labels })).snapshots.map((one) => one.id),
    [id],
  );
  assert.equal((await ramet.vms.snapshots.get(id)).memoryBytes, 128 << 20);
});

if (ALL) {
  test("Node runs code, and installs a package", async (t) => {
    const spec = new VmSpec({ memory: "512M", hostSettings: true, workdir: "/app" }).with(new sdk.VmNodeJs());
    const vm = await create(t, ramet, spec);
    await vm.fs.writeTextFile("/six/package.json", '{"name": "six", "version": "1.0.0"}');
    await vm.fs.writeTextFile("/six/index.js", "module.exports = 6;");
    const installed = await vm.node.install(["/six"], { env: { npm_config_offline: "true" } });
    assert.equal(installed.exitCode, 0, installed.stderr);
    const code = `console.log(JSON.stringify([require('six') * 7, process.argv[1]]))`;
    assert.deepEqual((await vm.node.runCode({ code, argv: ["-$x"] })).result, [42, "-$x"]);
  });
}
