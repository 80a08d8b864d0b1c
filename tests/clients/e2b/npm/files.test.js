import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { FileNotFoundError, InvalidArgumentError, NotEnoughSpaceError, TemplateError } from "e2b";
import { create, eventually, patient, sh } from "./support.js";

const sandbox = await create();
const { files } = sandbox;

test("text, bytes and streams come back as they were written", async () => {
  assert.deepEqual(await files.write("~/new/é.txt", "héllo"), {
    name: "é.txt",
    path: "/home/user/new/é.txt",
    type: "file",
    metadata: undefined,
  });
  assert.equal(await files.read("new/é.txt"), "héllo");
  await files.write("empty", "");
  assert.equal(await files.read("empty"), "");

  const blob = new Blob([randomBytes(1_500_000)]);
  const bytes = Buffer.from(await blob.arrayBuffer());
  const ways = [["form", blob], ["stream", blob.stream()], ["gzip", blob, { gzip: true }]];
  for (const [name, data, options] of ways) {
    await files.write(name, data, options);
    const stream = await files.read(name, { format: "stream" });
    assert.ok(bytes.equals(Buffer.from(await new Response(stream).arrayBuffer())), name);
  }
  assert.ok(bytes.equals(await files.read("form", { format: "bytes" })));
});

test("many files with odd names are written at once", async () => {
  const names = ["-a", "b c", 'd"e', "f%20g", "h;i=j", "ü&+#?"];
  await files.write(names.map((name) => ({ path: `odd/${name}`, data: name })));
  assert.deepEqual((await files.list("odd")).map(({ name }) => name), names);
  for (const name of names) assert.equal(await files.read(`odd/${name}`), name);
});

test("directories are made, listed to a depth, moved and removed", async () => {
  assert.equal(await files.makeDir("tree/a/b"), true);
  assert.equal(await files.makeDir("tree/a/b"), false);
  await sh(sandbox, "echo 123 >tree/a/file; chmod 640 tree/a/file; ln -s a tree/link");
  const paths = async (depth) => (await files.list("tree", { depth })).map(({ path }) => path.slice(16));
  assert.deepEqual(await paths(), ["a", "link"]);
  assert.deepEqual(await paths(2), ["a", "a/b", "a/file", "link"]);

  const { type, size, mode, permissions, owner, modifiedTime } = await files.getInfo("tree/a/file");
  assert.deepEqual([type, size, mode, permissions, owner], ["file", 4, 0o640, "-rw-r-----", "user"]);
  assert.ok(Math.abs(modifiedTime - Date.now()) < 3_600_000);
  assert.equal((await files.getInfo("tree/link")).symlinkTarget, "a");

  assert.equal((await files.rename("tree/a", "tree/new/place")).type, "dir");
  assert.equal(await files.exists("tree/new/place/file"), true);
  await files.remove("tree");
  await files.remove("tree");
  assert.equal(await files.exists("tree"), false);
});

test("each fault has its exception", async () => {
  await assert.rejects(files.read("missing"), FileNotFoundError);
  await assert.rejects(files.list("missing"), FileNotFoundError);
  await assert.rejects(files.rename("missing", "other"), FileNotFoundError);
  await assert.rejects(files.watchDir("missing", () => {}), FileNotFoundError);
  await assert.rejects(files.read("/etc"), InvalidArgumentError);
  await assert.rejects(files.list("/etc/passwd"), InvalidArgumentError);
  await assert.rejects(files.write("a", "", { metadata: { a: "b" } }), TemplateError);
  await assert.rejects(files.write("/etc/mine", ""), /403.*Permission denied/);
  await files.write("/etc/mine", "", { user: "root" });

  await sh(sandbox, "mkdir /small && mount -t tmpfs -o size=16k none /small", { user: "root" });
  await files.write("/small/file", "old");
  await assert.rejects(files.write("/small/file", "x".repeat(100_000)), NotEnoughSpaceError);
  assert.equal(await files.read("/small/file"), "old");
});

test("a watch reports what happens below a directory", async () => {
  await files.makeDir("watched/below");
  const seen = new Set();
  const onEvent = ({ type, name }) => seen.add(`${type} ${name}`);
  const watch = await files.watchDir("watched", onEvent, { recursive: true, ...patient });
  await files.write("watched/below/a", "text");
  await eventually(() => seen.has("create below/a") && seen.has("write below/a"));
  await files.rename("watched/below/a", "watched/b");
  await eventually(() => seen.has("rename below/a") && seen.has("create b"));
  await files.remove("watched/b");
  await eventually(() => seen.has("remove b"));
  await watch.stop();
});

test("a signed URL opens one file, one way, until it expires", async () => {
  const body = new FormData();
  body.append("file", new Blob(["<script></script>"]), "ignored");
  const upload = await sandbox.uploadUrl("page.html", { useSignatureExpiration: 3600 });
  assert.equal((await fetch(upload, { method: "POST", body })).status, 200);
  const download = await sandbox.downloadUrl("page.html");
  const reply = await fetch(download);
  assert.equal(await reply.text(), "<script></script>");
  assert.match(reply.headers.get("content-disposition"), /^attachment/);

  const expired = await sandbox.downloadUrl("page.html", { useSignatureExpiration: -60 });
  for (const url of [upload, expired, download.replace("page", "other"), `${download}&username=root`]) {
    assert.equal((await fetch(url)).status, 401, url);
  }
});
