import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

assert.ok(process.env.FREESTYLE_API_URL, "without FREESTYLE_API_URL, their package calls their hosts");

const PATIENCE_MS = 600_000;

/** Whether the slow cases run too. */
export const ALL = Boolean(process.env.RAMET_TEST_ALL);
/** The discriminators make each a cached layer, which boots once. The second is the tour's. */
export const SMALL = { image: "default", memory: "128M", disk: "64M", discriminator: "small" };
export const DEBIAN = { memSizeGb: 0.5, rootfsSizeGb: 2, discriminator: "tour" };

/** Makes a VM with a client of either package, and deletes it after the test. */
export async function create(t, client, options) {
  const { vm } = await client.vms.create(options);
  t.after(() => vm.delete().catch((error) => assert.match(error.message, /VM_NOT_FOUND/)));
  return vm;
}

export async function sh(vm, command) {
  const { stdout, stderr, statusCode } = await vm.exec(command);
  assert.equal(statusCode, 0, `${command}: ${stderr}`);
  return stdout.trimEnd();
}

export async function until(isDone) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await isDone())) {
    assert.ok(Date.now() < deadline, `still waiting for ${isDone}`);
    await sleep(200);
  }
}

/** What a terminal has printed. */
export class Screen {
  text = "";
  onData = (data) => (this.text += Buffer.from(data).toString("latin1"));
  shows = (words) => until(() => this.text.includes(words));
}
