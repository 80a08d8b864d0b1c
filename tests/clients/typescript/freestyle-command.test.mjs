// Freestyle's own `freestyle vm` commands. Its `ssh`, `--ssh` and `login` reach its hosts, and are never run.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { ramet } from "ramet";
import { ALL, SMALL } from "./support.mjs";

const program = fileURLToPath(new URL("node_modules/freestyle/cli.mjs", import.meta.url));
const { FREESTYLE_API_URL, FREESTYLE_API_KEY, PROJECT } = process.env;

async function vm(...args) {
  const options = { cwd: PROJECT, env: { FREESTYLE_API_URL, FREESTYLE_API_KEY } };
  return (await promisify(execFile)(process.execPath, [program, "vm", ...args], options)).stdout;
}

/** It prints its progress before the JSON. */
const json = (text) => JSON.parse(text.slice(text.indexOf("{")));

test("create, list, exec and delete", async (t) => {
  const { id } = await ramet.vms.snapshots.create({ spec: SMALL });
  t.after(() => ramet.vms.snapshots.delete(id));
  const created = await vm("create", "--snapshot", id, "--exec", "echo made >/made");
  const [, vmId] = created.match(/VM ID: (\S+)/);
  t.after(() => ramet.vms.delete(vmId).catch(() => {}));
  assert.match(await vm("list"), new RegExp(`${vmId} +running +\\d`));
  assert.match(await vm("exec", vmId, "cat /made; exit 3"), /made\n[^]*Exit code: 3/);
  assert.equal(json(await vm("exec", vmId, "cat /made", "--json")).stdout, "made\n");
  await vm("delete", vmId);
  assert.ok(json(await vm("list", "--json")).vms.every((listed) => listed.id !== vmId));
  await assert.rejects(vm("exec", vmId, "true"), { code: 1, stderr: /VM_NOT_FOUND/ });
  await assert.rejects(vm("create", "--domain", "a.example"), { code: 1, stderr: /domains is not supported/ });
});

if (ALL) {
  test("create with no snapshot gives Debian", async () => {
    const created = await vm("create", "--name", "tried", "--exec", "cat /etc/os-release", "--delete");
    assert.match(created, /ID=debian[^]*VM deleted/);
  });
}
