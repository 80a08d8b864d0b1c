#!/bin/bash
# Checks the page's types. scripts/lint-js.sh has the other rules.
set -euo pipefail

cd "$(dirname "$0")"
./install.sh
node_modules/.bin/tsc
