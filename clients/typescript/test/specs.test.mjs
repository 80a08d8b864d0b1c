import assert from "node:assert/strict";
import { test } from "node:test";
import {
  VmBaseImage,
  VmNodeJs,
  VmPython,
  VmSpec,
  VmTemplate,
  VmWith,
  VmWithInstance,
  debugCreateRequests,
} from "ramet";
import { json, serve } from "./server.mjs";

const body = async (options) => (await debugCreateRequests(undefined, options))[0].body;
const builder = (hooks) =>
  Object.assign(new (class VmThing extends VmWith {})(), { createInstance: () => new VmWithInstance() }, hooks);

test("later values win, and lists and tables are joined", async () => {
  const spec = new VmSpec({ image: "a", env: { A: "1" }, users: [{ name: "ada" }] })
    .image("b")
    .env({ B: "2" })
    .apt("jq")
    .apt("git", "jq")
    .users([{ name: "ada", sudo: true }])
    .setup("make", "make")
    .idleTimeoutSeconds(null);
  assert.deepEqual((await body(spec)).spec, {
    image: "b",
    env: { A: "1", B: "2" },
    apt: ["jq", "git"],
    users: [{ name: "ada", sudo: true }],
    setup: ["make", "make"],
    idleTimeoutSeconds: null,
  });
});

test("an option that the SDK does not know goes to the daemon, which names it", async () => {
  assert.deepEqual(await body({ nics: [1], spec: new VmSpec({ typo: 1 }).cpus(2) }), {
    nics: [1],
    spec: { typo: 1, cpus: 2 },
  });
  assert.deepEqual(await body(), {});
});

test("snapshot() nests what came before it, builders too", async () => {
  const spec = new VmSpec().with(new VmPython()).snapshot().apt("jq");
  const expected = { spec: { apt: ["jq"], snapshot: { with: ["python"], snapshot: { cpus: 2 } } } };
  assert.deepEqual(await body({ spec, snapshot: new VmSpec({ cpus: 2 }) }), expected);
});

test("runtimes are given by name or as builders", async (t) => {
  assert.deepEqual(await body({ with: ["node"] }), { with: ["node"] });
  assert.deepEqual(await body({ with: { js: new VmNodeJs() } }), { snapshot: { with: ["node"] } });
  const { client, requests } = await serve(t, [json({ stdout: 'noise\n{"a": 1}\n' })]);
  const vm = client.vms.ref({ vmId: "a", spec: new VmSpec().with(new VmNodeJs()).snapshot() });
  assert.deepEqual((await vm.node.runCode({ code: "'$x'", argv: ["-y"] })).result, { a: 1 });
  assert.deepEqual(requests[0].body.command, ["node", "--eval='$x'", "--", "-y"]);
  assert.equal(vm.with("node"), vm.node);
});

test("commands and waits become one-shot services in order, with their scripts as files", async () => {
  const { spec } = await body(new VmSpec().runCommands("one", " ", "two").waitFor("three"));
  const [first, second, third] = spec.systemd.services;
  assert.deepEqual(
    spec.systemd.services.map(({ requires }) => requires),
    [[], [first.name], [second.name]],
  );
  const script = ({ exec }) => spec.additionalFiles[exec[0].replace("/bin/bash ", "")].content;
  assert.equal(script(second), "#!/bin/bash\ntwo");
  assert.match(script(third), /until \(\nthree\n\); do sleep 2; done/);
  assert.ok(spec.systemd.services.every((service) => service.mode === "oneshot" && !("bash" in service)));
});

test("each hook of a builder changes its part, and the caller's spec stays as it was", async () => {
  const spec = new VmSpec({ discriminator: "d", apt: ["a"] }).with(
    builder({
      configureSpec: async (outer) => (outer.raw.apt.push("b"), outer),
      configureSnapshotSpec: (inner) => inner.workdir("/inner"),
      configureBaseImage: (image) => image.runCommands("echo END"),
      configure: (options) => ({ ...options, name: "named" }),
    }),
  );
  const baseImage = { dockerfileContent: "FROM debian\nRUN <<'END_'\necho END\nEND_" };
  const snapshot = { discriminator: "d", workdir: "/inner" };
  const expected = { name: "named", spec: { discriminator: "d", apt: ["a", "b"], baseImage, snapshot } };
  assert.deepEqual([await body(spec), await body(spec)], [expected, expected]);
  assert.deepEqual(Object.keys(spec.builders), ["thing"]);
});

test("a template's builders are applied too", async () => {
  const thing = builder({
    configureNestedTemplate(inner) {
      return this.composeTemplates(inner, new VmTemplate({ aptDeps: ["a"] }));
    },
  });
  const template = new VmTemplate({ baseImage: new VmBaseImage().from("alpine"), with: { thing } });
  const expected = { baseImage: { dockerfileContent: "FROM alpine" }, snapshot: { aptDeps: ["a"] } };
  assert.deepEqual(await body({ template }), { template: expected });
});

test("a mistake in a spec is named", async () => {
  assert.throws(() => new VmSpec().with("node"), /node needs a builder/);
  assert.throws(() => new VmSpec().waitFor("true", { intervalSeconds: 0 }), /intervalSeconds/);
  await assert.rejects(body({ services: [{ name: "web", exec: ["a"], bash: "b" }] }), /web has both/);
  const loop = new VmSpec();
  await assert.rejects(body(loop.set({ spec: loop })), /at most 32 deep/);
});
