// The browser, the `ramet` command, and the page as a user sees it.

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { promisify } from "node:util";

import { chromium } from "playwright-core";

/** A guest on a crowded, emulated host can take this long. */
const PATIENCE_MS = 300_000;

export function launch() {
  const candidates = ["chromium", "chromium-browser"].flatMap((name) =>
    process.env.PATH.split(delimiter).map((directory) => join(directory, name)),
  );
  return chromium.launch({ executablePath: candidates.find(existsSync), args: ["--disable-gpu", "--disable-quic"] });
}

/** Returns what the command prints. */
export async function ramet(args, env = {}) {
  const { stdout } = await promisify(execFile)("ramet", args, { env: { ...process.env, ...env } });
  return stdout.trim();
}

export const inspect = async (vm) => JSON.parse(await ramet(["vm", "inspect", vm, "--json"]));

export const signInUrl = (env) => ramet(["ui", "--no-open"], env);

export class Tab {
  /** What the page threw, or its policy stopped. */
  faults = [];

  static async open(browser, options = {}) {
    const context = await browser.newContext({
      viewport: { width: 1280, height: 760 },
      reducedMotion: "reduce",
      ...options,
    });
    context.setDefaultTimeout(PATIENCE_MS);
    return new Tab(await context.newPage());
  }

  constructor(page) {
    this.page = page;
    this.tree = page.getByRole("tree");
    this.details = page.getByRole("region", { name: "Details" });
    this.terminal = page.getByRole("region", { name: "Terminal" });
    this.dialog = page.getByRole("dialog");
    page.on("pageerror", (error) => this.faults.push(error.message));
    page.on("console", (message) => {
      if (/Content.Security.Policy|Trusted/i.test(message.text())) this.faults.push(message.text());
    });
  }

  row(id) {
    return this.tree.locator(`#${id}`);
  }

  filter(text) {
    return this.page.getByRole("searchbox", { name: "Filter" }).fill(text);
  }

  /** Waits until the row shows this state. */
  shows(id, state) {
    return this.row(id).getByText(state, { exact: true }).waitFor();
  }

  /** The id of the selected row, once that is none of `others`. */
  selected(...others) {
    const not = others.map((id) => `:not(#${id})`).join("");
    return this.tree.locator(`[aria-selected=true]${not}`).getAttribute("id");
  }

  async level(id) {
    return Number(await this.row(id).getAttribute("aria-level"));
  }

  press(label) {
    return this.details.getByRole("button", { name: label, exact: true }).click();
  }

  /** Fills in the open dialog and submits it. Returns the error that it shows, if it stays open. */
  async answer(label, fields = {}) {
    for (const [name, value] of Object.entries(fields)) await this.dialog.getByLabel(name).fill(value);
    await this.dialog.getByRole("button", { name: label, exact: true }).click();
    const outcome = await this.page.waitForFunction(() =>
      document.querySelector("dialog") ? document.querySelector("dialog [role=alert]")?.textContent : true,
    );
    const error = await outcome.jsonValue();
    return error === true ? undefined : error;
  }

  /** Presses a button that asks, and waits for its verb to succeed. */
  async confirm(label, fields) {
    await this.press(label);
    const error = await this.answer(label, fields);
    if (error) throw new Error(error);
  }

  async openTerminal(label = "Open terminal") {
    await this.press(label);
    await this.terminal.getByRole("status").filter({ hasNotText: "Connecting" }).waitFor();
    const status = await this.terminal.getByRole("status").textContent();
    if (!status.startsWith("Ctrl+]")) throw new Error(status);
  }

  async enter(command) {
    await this.page.keyboard.type(`${command}\n`);
  }

  /** Waits until the terminal shows this text. */
  prints(text) {
    return this.terminal.locator(".xterm-rows > div").filter({ hasText: text }).first().waitFor();
  }
}
