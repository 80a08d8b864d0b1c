// The methods that docs/guides/freestyle.md lists and the tour leaves out. As the tour, it runs on both packages.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { Errors, Freestyle, VmBaseImage, VmSpec, VmTemplate, VmWith, VmWithInstance, freestyle } from "freestyle";
import { ALL, DEBIAN, SMALL, create, sh, until } from "./support.mjs";

const small = (t, options) => create(t, freestyle, { snapshot: new VmSpec(SMALL), ...options });

test("files", async (t) => {
  const vm = await small(t);
  const [path, bytes] = ["/srv/a b/-é%41?#'", randomBytes(70_000)];
  await vm.fs.mkdir("/srv/a b/deep", true);
  await vm.fs.writeFile(path, bytes);
  assert.ok(bytes.equals(await vm.fs.readFile(path)));
  const { size, isFile, isDirectory, permissions, owner } = await vm.fs.stat(path);
  assert.deepEqual([size, isFile, isDirectory, permissions, owner], [70_000, true, false, "644", "root"]);
  const entries = (await vm.fs.readDir("/srv/a b")).map(({ name, kind }) => `${kind} ${name}`);
  assert.deepEqual(entries.sort(), ["directory deep", "file -é%41?#'"]);
  assert.equal(await vm.fs.exists(`${path}/below`), false);

  await vm.fs.writeTextFile("/tmp/latin", "é", "latin1");
  assert.equal(await vm.fs.readTextFile("/tmp/latin", "hex"), "e9");
  await assert.rejects(vm.user({ username: "nobody" }).fs.writeTextFile("/etc/passwd", ""), Errors.ForbiddenError);
  await assert.rejects(vm.fs.remove("/srv/a b"));
  await vm.fs.remove("/srv/a b", true);
  await vm.fs.remove("/srv/a b");
  await assert.rejects(vm.fs.readFile(path), Errors.NotFoundError);

  await vm.fs.mkdir("relative");
  assert.deepEqual([await vm.fs.exists("/root/relative"), await vm.fs.exists("/relative")], [true, false]);
  await vm.fs.writeTextFile("relative/note", "here");
  assert.equal(await sh(vm, "cat relative/note"), "here");
  assert.equal(await vm.fs.readTextFile("~/relative/note"), "here");
});

test("watchFiles, with a fetch that supplies the base of the URL", async (t) => {
  const { vmId } = await small(t);
  const baseUrl = process.env.FREESTYLE_API_URL;
  const client = new Freestyle({ fetch: (url, options) => fetch(new URL(url, baseUrl), options) });
  const vm = client.vms.ref({ vmId });
  await sh(vm, "while :; do touch /root/watched; sleep 1; done >/dev/null 2>&1 &");
  const { value } = await vm.fs.watchFiles().next();
  assert.match(`${value.eventType} ${value.filename}`, /^(create|modify) .*watched$/);
});

test("exec with a timeout and with a terminal", async (t) => {
  const vm = await small(t);
  assert.equal((await vm.exec({ command: "sleep 1000", timeoutMs: 500 })).statusCode, 124);
  assert.equal((await vm.exec({ command: "echo logged", terminal: "build" })).stdout, "logged\n");
  assert.deepEqual(
    (await vm.terminals.list()).terminals.map(({ name }) => name),
    ["build"],
  );
  assert.deepEqual(
    (await vm.terminals.getLogs({ terminalId: "build" })).logs.map(({ line }) => line),
    ["logged"],
  );
  assert.match((await vm.terminals.getOutput({ terminalId: "build" })).output, /logged/);
});

test("stop, waitForExit, resize, start and delete", async (t) => {
  const vm = await small(t, { idleTimeoutSeconds: null, persistence: { type: "persistent" } });
  await sh(vm, "echo kept >/kept");
  const exit = vm.waitForExit();
  assert.equal((await vm.stop()).vmId, vm.vmId);
  assert.match((await exit).exitStatus, /stopped/);
  await vm.resize({ memSizeGb: 0.25, rootfsSizeGb: 1, vcpuCount: 1 });
  const { memoryBytes, diskBytes } = await vm.ref({ vmId: vm.vmId }).getInfo();
  assert.deepEqual([memoryBytes, diskBytes], [1 << 28, 1 << 30]);
  if (ALL) {
    await vm.start({ idleTimeoutSeconds: 900, waitForReadySignal: true });
    assert.equal(await sh(vm, "cat /kept"), "kept");
  }
  assert.equal((await vm.delete()).id, vm.vmId);
});

test("snapshots from a spec and from a template, and builders on a handle", async (t) => {
  class VmMarker extends VmWith {
    configureSpec = (spec) => spec.additionalFiles({ "/marker": { content: "marked" } });
    createInstance = () => new VmWithInstance();
  }
  const spec = new VmSpec(SMALL).snapshot().with(new VmMarker());
  const { snapshotId } = await freestyle.vms.snapshots.ensure({ spec, logger() {} });
  t.after(() => freestyle.vms.snapshots.delete({ snapshotId }));
  assert.equal((await freestyle.vms.snapshots.create({ spec })).snapshotId, snapshotId);
  const template = new VmTemplate({ snapshotId, workdir: "/from-template" });
  const { vmId } = await create(t, freestyle, { template, ports: [{ port: 443, targetPort: 3000 }] });
  const { vm } = await freestyle.vms.get({ vmId, spec });
  assert.equal(await sh(vm.with("marker").vm, "pwd; cat /marker"), "/from-template\nmarked");
  assert.deepEqual(
    (await vm.getInfo()).ports.map(({ port }) => port),
    [3000],
  );
});

test("systemd", async (t) => {
  const vm = await create(t, freestyle, new VmSpec(DEBIAN));
  const added = await vm.systemd.create({ name: "hum", mode: "service", exec: ["echo humming; sleep 1000"] });
  assert.ok(added.success, added.message);
  const hum = vm.systemd.service("hum");
  await until(async () => (await hum.logs({ lines: 10 })).logs.some(({ message }) => message === "humming"));
  assert.ok((await vm.systemd.list()).services.some(({ name }) => name.startsWith("hum")));
  for (const [verb, state] of [
    ["stop", "inactive"],
    ["start", "active"],
    ["restart", "active"],
  ]) {
    assert.ok((await hum[verb]()).results[0].success, verb);
    assert.equal((await hum.status()).activeState, state);
  }
  assert.ok((await hum.delete()).success);
  assert.equal(await vm.fs.exists("/etc/systemd/system/hum.service"), false);
});

test("identities, their grants and their tokens", async (t) => {
  const { vmId } = await small(t);
  const { identityId } = await freestyle.identities.create();
  const { tokens, permissions } = freestyle.identities.ref({ identityId });
  const isListed = async () => (await freestyle.identities.list()).identities.some(({ id }) => id === identityId);
  assert.ok(await isListed());
  const { token, tokenId } = await tokens.create();
  assert.deepEqual(
    (await tokens.list()).tokens.map(({ id }) => id),
    [tokenId],
  );
  const { vm } = await new Freestyle({ accessToken: token }).vms.get({ vmId });

  await permissions.vms.grant({ vmId });
  assert.equal(await sh(vm, "id -un"), "root");
  await permissions.vms.update({ vmId, allowedUsers: ["nobody"] });
  assert.equal(await sh(vm, "id -un"), "nobody");
  assert.deepEqual((await permissions.vms.get({ vmId })).allowedUsers, ["nobody"]);
  assert.deepEqual(
    (await permissions.vms.list({ limit: 5 })).permissions.map((grant) => grant.vmId),
    [vmId],
  );
  assert.deepEqual((await permissions.vms.list({ cursor: "1" })).permissions, []);
  await permissions.vms.revoke({ vmId });
  await assert.rejects(vm.exec("true"), Errors.ForbiddenError);

  await freestyle.identities.delete({ identityId });
  await assert.rejects(vm.exec("true"), Errors.UnauthorizedError);
  assert.ok(!(await isListed()));
});

test("what is not supported is refused by name", async () => {
  await assert.rejects(freestyle.vms.create({ domains: [{ domain: "a.example", vmPort: 80 }] }), /domains/);
  await assert.rejects(freestyle.vms.create({ nics: [{}] }), /nics/);
  await assert.rejects(freestyle.vms.create({ udpHolePunchPorts: [1] }), /udpHolePunchPorts/);
  await assert.rejects(freestyle.vms.ref({ vmId: "any" }).optimize(), /optimize/);
  await assert.rejects(async () => freestyle.git.repos.list(), /git/);
});

if (ALL) {
  test("a spec with a Dockerfile, users, groups, commands and a wait", async (t) => {
    const spec = new VmSpec()
      .memSizeGb(0.5)
      .rootfsSizeGb(2)
      .vcpuCount(1)
      .baseImage(new VmBaseImage("FROM debian:trixie-slim").runCommands("echo image >/log"))
      .groups([{ name: "team" }])
      .users([{ name: "ada", groups: ["team"] }])
      .runCommands("echo one >>/log", "echo two >>/log")
      .waitFor("grep two /log");
    const vm = await create(t, freestyle, spec);
    assert.equal(await sh(vm.user({ username: "ada" }), "id -Gn; cat /log"), "ada team\nimage\none\ntwo");
  });
}
