import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "e2b";

assert.ok(process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL, "run this through run.sh");

export const TEMPLATE = process.env.TEMPLATE;
/** In milliseconds. An emulated host on a crowded machine is this slow. */
export const LONG = 1_200_000;
export const patient = { requestTimeoutMs: LONG, timeoutMs: LONG };
/** The metadata of every sandbox of this file. */
export const mine = { run: randomUUID() };

after(async () => {
  const left = await Sandbox.list({ query: { metadata: mine } }).nextItems();
  for (const { sandboxId } of left) await Sandbox.kill(sandboxId, patient);
});

export function create(options = {}) {
  const metadata = { ...mine, ...options.metadata };
  return Sandbox.create({ template: TEMPLATE, ...patient, ...options, metadata });
}

export async function sh(sandbox, command, options = {}) {
  return (await sandbox.commands.run(command, { ...patient, ...options })).stdout.trim();
}

export async function eventually(condition) {
  for (const end = Date.now() + LONG / 4; !(await condition()); await sleep(100)) {
    assert.ok(Date.now() < end, `it never came true: ${condition}`);
  }
}

export function ramet(...args) {
  return JSON.parse(execFileSync("ramet", ["--json", ...args], { encoding: "utf8" }));
}

/** The sandbox as seen by a client that has only a token. */
export function withToken(sandboxId, token) {
  return new Sandbox({ sandboxId, envdVersion: "0.5.7", envdAccessToken: token, apiKey: token, ...patient });
}
