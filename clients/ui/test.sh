#!/bin/bash
# The page's tests that need no browser and no guest.
set -euo pipefail

cd "$(dirname "$0")"
./install.sh
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
node_modules/.bin/esbuild test/*.test.ts --bundle --platform=node --log-level=warning --outdir="$out"
node --test "$out"/*.js
