#!/bin/bash
# Usage: run.sh [PART...]
#
# Runs Freestyle's packages, and ours as `npm pack` makes it, against the daemon of ../run.sh.
set -euo pipefail

cd "$(dirname "$0")"
root=$PWD/../../..
export FREESTYLE_API_URL=${RAMET_URL:?} FREESTYLE_API_KEY=${RAMET_API_KEY:?}
command -v chromium >/dev/null || "$root/scripts/install-packages.sh" chromium
"$root/scripts/npm-install.sh" .
"$root/scripts/npm-install.sh" "$root/clients/typescript"

PROJECT=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet project.XXXXXX")
export PROJECT
trap 'rm -rf "$PROJECT" node_modules/ramet' EXIT
(cd "$root/clients/typescript" && npm pack --silent --pack-destination "$PROJECT" >/dev/null)
echo '{"private": true}' >"$PROJECT/package.json"
(cd "$PROJECT" && npm install --silent --prefer-offline --no-audit --ignore-scripts ./ramet-*.tgz)
ln -sfn "$PROJECT/node_modules/ramet" node_modules/ramet

on_theirs() { node "$1"; }

# The project has no `freestyle`, so the program cannot reach it by mistake.
on_ours() {
    cp support.mjs "$PROJECT"
    sed 's/ from "freestyle";$/ from "ramet";/' "$1" >"$PROJECT/$1"
    env -u RAMET_URL -u RAMET_API_KEY node "$PROJECT/$1"
}

[ $# -gt 0 ] || set -- tour methods freestyle-command freestyle-pty sdk package browser
export NODE_OPTIONS=--test-reporter=spec
failed=()
for part in "$@"; do
    echo "typescript: $part"
    case $part in
    tour) on_theirs tour.mjs && on_ours tour.mjs ;;
    methods) on_theirs methods.test.mjs && on_ours methods.test.mjs ;;
    freestyle-pty) node --experimental-websocket freestyle-pty.test.mjs ;;
    *) node "$part.test.mjs" ;;
    esac || failed+=("$part")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "typescript: failed: ${failed[*]}" >&2
    exit 1
fi
