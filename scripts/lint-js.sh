#!/bin/bash
# Usage: lint-js.sh [ESLINT_ARGUMENT...]
#
# Lints all JavaScript and TypeScript in the repository, or the paths given, which start at its root.
set -euo pipefail

cd "$(dirname "$0")/.."
scripts/npm-install.sh scripts/lint-js
exec scripts/lint-js/node_modules/.bin/eslint --config scripts/lint-js/eslint.config.js --max-warnings 0 "${@:-.}"
