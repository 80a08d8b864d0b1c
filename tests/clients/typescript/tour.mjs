// One program for Freestyle's package and for ours. run.sh runs it as it is, and again with "ramet" in
// its import. It needs FREESTYLE_API_URL and FREESTYLE_API_KEY, and a daemon on this host.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Errors, Freestyle, VmSpec, VmWith, VmWithInstance, freestyle } from "freestyle";

assert.ok(process.env.FREESTYLE_API_URL, "without FREESTYLE_API_URL, their package calls their hosts");

const INSTALL_SCRIPT = `set -e
printf '#!/bin/sh\\necho "hello, $1"\\n' >/usr/local/bin/greet
chmod +x /usr/local/bin/greet
echo installed >>/var/log/greeter
`;
// Its word is made when it starts and lives only in memory, so VMs that say the same word share one start.
const SERVER_SCRIPT = `word=$(cat /proc/sys/kernel/random/uuid)
mkfifo /run/word
systemd-notify --ready
while :; do echo "$word" >/run/word; sleep 0.2; done
`;
const ASK_SERVER = "head -n 1 /run/word";

class GreeterInstance extends VmWithInstance {
  async greet(name) {
    return sh(this.vm, `greet ${name}`);
  }
}

/** A runtime in the form of Freestyle's packages: a one-shot service that runs an install script. */
class VmGreeter extends VmWith {
  configureSnapshotSpec(spec) {
    const service = {
      name: "install-greeter",
      mode: "oneshot",
      deleteAfterSuccess: true,
      exec: ["bash /opt/install-greeter.sh"],
      timeoutSec: 300,
    };
    const additionalFiles = { "/opt/install-greeter.sh": { content: INSTALL_SCRIPT } };
    return this.composeSpecs(spec, new VmSpec({ additionalFiles, systemd: { services: [service] } }));
  }

  createInstance() {
    return new GreeterInstance();
  }
}

/** Every spec here is built on this layer, so Debian boots once. */
const base = () => new VmSpec({ memSizeGb: 0.5, rootfsSizeGb: 2, discriminator: "tour" }).snapshot();

/** A repository that the daemon can clone. It stays for the next run, whose layers are then cached. */
function repository() {
  const path = join(process.env.RAMET_HOME, "tour-repo");
  if (!existsSync(path)) {
    mkdirSync(path);
    writeFileSync(join(path, "server.sh"), SERVER_SCRIPT);
    const env = { PATH: process.env.PATH, GIT_CONFIG_GLOBAL: "/dev/null" };
    const git = (...args) =>
      execFileSync("git", ["-c", "user.name=Tour", "-c", "user.email=tour@example.com", ...args], { cwd: path, env });
    git("init", "--quiet", "--initial-branch=main");
    git("add", ".");
    git("commit", "--quiet", "--message=Add the server");
  }
  return path;
}

async function sh(vm, command) {
  const { stdout, stderr, statusCode } = await vm.exec(command);
  assert.equal(statusCode, 0, `${command}: ${stderr}`);
  return stdout.trimEnd();
}

const state = async (vm) => (await vm.getInfo()).state;
const step = (title) => console.log(`tour: ${title} (at ${Math.round(process.uptime())} s)`);
const made = new Set();

async function create(options) {
  const created = await freestyle.vms.create(options);
  made.add(created.vmId);
  return created;
}

async function remove(...vms) {
  for (const { vmId } of vms) {
    await freestyle.vms.delete({ vmId });
    made.delete(vmId);
  }
}

try {
  step("create with files and a working directory");
  const plain = await create({
    spec: base(),
    workdir: "/work",
    additionalFiles: {
      "/work/note.txt": { content: "grüße\n" },
      "/work/bytes": { content: "AP8=", encoding: "base64" },
    },
  });
  assert.equal(await sh(plain.vm, "pwd; cat note.txt"), "/work\ngrüße");
  assert.deepEqual([...(await plain.vm.fs.readFile("/work/bytes"))], [0, 255]);
  await remove(plain);

  step("create from a spec whose one-shot service runs an install script");
  const greeting = await create({ spec: base().snapshot().with("greeter", new VmGreeter()) });
  assert.equal(await greeting.vm.greeter.greet("tour"), "hello, tour");
  assert.equal(await greeting.vm.fs.readTextFile("/var/log/greeter"), "installed\n");
  await remove(greeting);

  step("create from a cached spec with a repository and a service");
  const spec = base()
    .repo(repository(), "/srv/app")
    .systemdService({ name: "server", exec: ["bash /srv/app/server.sh"], readySignal: true });
  const first = await create({ spec });
  const word = await sh(first.vm, ASK_SERVER);
  assert.match(word, /^[0-9a-f-]{36}$/);
  await remove(first);
  const { vm, vmId } = await create({ spec });
  assert.equal(await sh(vm, ASK_SERVER), word);
  assert.equal(await sh(vm, "git -C /srv/app log --format=%s"), "Add the server");
  assert.equal((await vm.systemd.service("server").status()).activeState, "active");

  step("exec");
  const failed = await vm.exec({ command: "echo out; echo err >&2; exit 3" });
  assert.deepEqual([failed.stdout, failed.stderr, failed.statusCode], ["out\n", "err\n", 3]);

  step("snapshot, and create from it");
  await vm.fs.writeTextFile("/root/stage", "before");
  const { snapshotId, sourceVmId } = await vm.snapshot();
  assert.equal(sourceVmId, vmId);
  await vm.fs.writeTextFile("/root/stage", "after");
  const restored = await create({ snapshotId });
  assert.equal(await sh(restored.vm, `${ASK_SERVER}; cat /root/stage`), `${word}\nbefore`);
  await remove(restored);
  await freestyle.vms.snapshots.delete({ snapshotId });

  step("fork two");
  const { forks } = await vm.fork({ count: 2 });
  for (const fork of forks) made.add(fork.vmId);
  assert.equal(new Set([vmId, ...forks.map((fork) => fork.vmId)]).size, 3);
  await forks[0].vm.fs.writeTextFile("/root/stage", "first fork");
  assert.equal(await sh(forks[0].vm, `${ASK_SERVER}; cat /root/stage`), `${word}\nfirst fork`);
  assert.equal(await sh(forks[1].vm, `${ASK_SERVER}; cat /root/stage`), `${word}\nafter`);
  await remove(...forks);

  step("fork one");
  // Freestyle 0.1.49 has `{vm}` only as the one entry of `forks`. Ours has it there and beside it.
  const forked = await vm.fork();
  const [only] = forked.forks;
  made.add(only.vmId);
  const { vm: child } = "vm" in forked ? forked : only;
  assert.deepEqual([forked.forks.length, child.vmId], [1, only.vmId]);
  assert.equal(await sh(child, `${ASK_SERVER}; cat /root/stage`), `${word}\nafter`);

  step("suspend, get by id, start");
  await vm.suspend();
  const { vm: found } = await freestyle.vms.get({ vmId });
  assert.equal(await state(found), "suspended");
  await found.start();
  assert.equal(await state(found), "running");
  assert.equal(await sh(found, ASK_SERVER), word);

  step("a scoped token");
  const { identity, identityId } = await freestyle.identities.create();
  await identity.permissions.vms.grant({ vmId, allowedUsers: ["nobody"] });
  const { token, tokenId } = await identity.tokens.create();
  const guest = new Freestyle({ accessToken: token });
  const scoped = guest.vms.ref({ vmId });
  assert.equal(await sh(scoped.user({ username: "nobody" }), "id -un"), "nobody");
  await assert.rejects(scoped.user({ username: "root" }).exec("true"), Errors.ForbiddenError);
  await assert.rejects(scoped.fork(), Errors.ForbiddenError);
  await assert.rejects(guest.vms.ref({ vmId: child.vmId }).exec("true"), Errors.ForbiddenError);
  await identity.tokens.revoke({ tokenId });
  await assert.rejects(scoped.exec("true"), Errors.UnauthorizedError);
  await freestyle.identities.delete({ identityId });

  step("kill, delete");
  await vm.kill();
  assert.equal(await state(vm), "stopped");
  await remove(vm, child);
  await assert.rejects(vm.getInfo(), Errors.VmNotFoundError);
  assert.ok((await freestyle.vms.list()).vms.every(({ id }) => id !== vmId && id !== child.vmId));
  step("done");
} finally {
  await Promise.allSettled([...made].map((vmId) => freestyle.vms.delete({ vmId })));
}
