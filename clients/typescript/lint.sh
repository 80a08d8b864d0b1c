#!/bin/bash
# The build type-checks the source against the API's description. scripts/lint-js.sh runs eslint.
set -euo pipefail

cd "$(dirname "$0")"
../../scripts/npm-install.sh .
node build.mjs
