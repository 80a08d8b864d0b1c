// Makes dist/. The wire types come from the API's description each time, and tsc checks every route against them.
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";
import openapi, { astToString } from "openapi-typescript";

const folder = fileURLToPath(new URL(".", import.meta.url));
process.chdir(folder);
rmSync("dist", { recursive: true, force: true });
mkdirSync("src/generated", { recursive: true });
copyFileSync("../../LICENSE", "LICENSE");

const description = new URL("../../docs/openapi.json", import.meta.url);
const types = await openapi(description, { defaultNonNullable: false, silent: true });
writeFileSync("src/generated/api.ts", astToString(types));
execFileSync(process.execPath, ["node_modules/typescript/bin/tsc"], { stdio: ["ignore", 2, 2] });

const common = {
  absWorkingDir: folder,
  entryPoints: ["src/index.ts"],
  bundle: true,
  target: "es2022",
  keepNames: true,
};
await build({ ...common, platform: "browser", format: "esm", outfile: "dist/browser.js" });
await build({ ...common, platform: "node", format: "cjs", outfile: "dist/node.cjs", external: ["undici", "ws"] });

// `import` and `require` share one copy, so that `instanceof` holds between them.
writeFileSync("dist/node.js", 'export * from "./node.cjs";\n');
writeFileSync("dist/node.d.ts", 'export * from "./types/index.js";\n');
writeFileSync("dist/types/package.json", '{ "type": "commonjs" }\n');
