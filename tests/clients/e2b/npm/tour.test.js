// The tour that Freestyle's package and Ramet's SDKs take, as far as E2B's API goes.
import assert from "node:assert/strict";
import { test } from "node:test";
import { AuthenticationError, Sandbox, SandboxNotFoundError } from "e2b";
import { create, eventually, patient, ramet, sh, withToken } from "./support.js";

test("a sandbox is set up, snapshotted, forked, paused, shared and killed", async () => {
  const first = await create({ envs: { GREETING: "hello" } });
  await first.files.write([
    { path: "app/install.sh", data: 'echo "$GREETING" >installed' },
    { path: "app/www/index.html", data: "served" },
  ]);
  const installed = await sh(first, "sh install.sh && pwd && cat installed", { cwd: "app" });
  assert.equal(installed, "/home/user/app\nhello");
  const serve = "exec httpd -f -p 8080 -h app/www";
  const service = await first.commands.run(serve, { background: true, timeoutMs: 0 });
  await service.disconnect();
  const page = (sandbox) => sh(sandbox, "wget -qO- http://127.0.0.1:8080 || true");
  await eventually(async () => (await page(first)) === "served");

  const { snapshotId } = await first.createSnapshot();
  const second = await create({ template: snapshotId });
  assert.equal(await page(second), "served");
  const running = await second.commands.list();
  assert.deepEqual(running.map(({ pid, args }) => [pid, args[2]]), [[service.pid, serve]]);

  const forks = [...(await second.fork({ count: 2, ...patient })), ...(await second.fork(patient))];
  assert.equal(forks.length, 3);
  for (const fork of forks) await fork.files.write("app/www/index.html", fork.sandboxId);
  for (const fork of forks) assert.equal(await page(fork), fork.sandboxId);
  assert.equal(await page(second), "served");
  await assert.rejects(sh(withToken(forks[0].sandboxId, second.envdAccessToken), "id"), AuthenticationError);

  assert.equal(await second.pause(), true);
  assert.equal((await Sandbox.getInfo(second.sandboxId)).state, "paused");
  const resumed = await Sandbox.connect(second.sandboxId, patient);
  assert.equal(await page(resumed), "served");
  assert.equal(await page(second), "served", "its first token still holds");

  const { token } = ramet("token", "create", "--vm", second.sandboxId, "--user", "user");
  const guest = withToken(second.sandboxId, token);
  assert.equal(await sh(guest, "whoami"), "user");
  assert.equal(await guest.files.read("app/installed"), "hello\n");
  await assert.rejects(sh(guest, "id", { user: "root" }), /403/);
  await assert.rejects(sh(withToken(first.sandboxId, token), "id"), /403/);
  await assert.rejects(guest.fork(), /403/);

  for (const sandbox of [first, second, ...forks]) assert.equal(await sandbox.kill(), true);
  assert.equal(await second.kill(), false);
  assert.equal(await second.isRunning(), false);
  await assert.rejects(Sandbox.connect(second.sandboxId), SandboxNotFoundError);
  await assert.rejects(sh(second, "id"), SandboxNotFoundError);
  assert.equal(await Sandbox.deleteSnapshot(snapshotId, patient), true);
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), false);
  await assert.rejects(create({ template: snapshotId }), /404/);
});

test("no template gives Debian, with bash, git, services and a user who may sudo", async () => {
  const sandbox = await create({ template: undefined });
  assert.equal((await sandbox.getInfo()).templateId, "base");
  const who = 'echo "$(. /etc/os-release; echo $ID) ${BASH_VERSION:+bash} $USER $PWD $(sudo whoami)"';
  const { stdout, stderr } = await sandbox.commands.run(who, patient);
  assert.deepEqual([stdout, stderr], ["debian bash user /home/user root\n", ""]);

  await sandbox.files.write("origin/serve.sh", "echo up >/tmp/service; exec sleep infinity");
  const setUp = `set -e
    git -C origin init -q && git -C origin add .
    git -C origin -c user.name=a -c user.email=a@example.com commit -qm first
    git clone -q origin app
    sudo systemd-run --quiet --unit app sh /home/user/app/serve.sh
    systemctl is-active app`;
  assert.equal(await sh(sandbox, setUp), "active");
  await eventually(() => sandbox.files.exists("/tmp/service"));
  await sandbox.kill();
});
