// The rules for every folder. None needs type information, so linting needs no folder's packages;
// a folder with TypeScript runs tsc in its own lint.sh.
import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  globalIgnores(["target", "**/dist/", "**/generated/", "**/.venv/"]),
  js.configs.recommended,
  { files: ["**/*.{ts,mts,cts,tsx}"], extends: [typescript.configs.strict] },
  {
    // A browser's test holds code for both sides.
    languageOptions: { globals: { ...globals.node, ...globals.browser } },
    rules: {
      eqeqeq: ["error", "always", { null: "ignore" }],
      "no-eval": "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Names and output are shown as text.",
        })),
      ],
    },
  },
);
