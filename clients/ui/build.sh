#!/bin/bash
# Usage: build.sh DIRECTORY
#
# Builds the page into DIRECTORY. A daemon serves the one named `ui` beside its program.
set -euo pipefail

out=$(realpath -m "$1")
cd "$(dirname "$0")"
./install.sh
node_modules/.bin/esbuild src/page.tsx --bundle --minify --format=esm --target=es2022 --legal-comments=none \
    --log-level=warning --outdir="$out"
(cd node_modules && tail -n +1 {@xterm/xterm,@xterm/addon-fit,eventsource-parser,preact}/LICENSE) >"$out/licenses.txt"
# make looks at index.html, so it comes last.
cp src/icon.svg src/index.html "$out"
