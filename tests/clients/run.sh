#!/bin/bash
# Usage: run.sh [SUITE...]
#
# Runs each tests/clients/SUITE/run.sh, by default all of them, against one daemon of their own. A suite
# gets RAMET_HOME, RAMET_URL, RAMET_API_KEY, `ramet` on its PATH, and RAMET_TEST_PAGE_ORIGIN: a free
# loopback address whose pages may use the API.
set -euo pipefail

cd "$(dirname "$0")"
programs=${RAMET_TEST_PROGRAMS:-$PWD/../../target/x86_64-unknown-linux-gnu/release}
if [ $# = 0 ]; then
    for script in */run.sh; do set -- "$@" "${script%/*}"; done
fi

unset RAMET_URL RAMET_API_KEY
RAMET_HOME=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-clients.XXXXXX")
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export PATH=$programs:$PATH RAMET_HOME RAMET_TEST_PAGE_ORIGIN=http://127.0.0.1:$port
trap 'RAMET_URL="" timeout 300 ramet shutdown >/dev/null || true; rm -rf "$RAMET_HOME"' EXIT
cat >"$RAMET_HOME/config.toml" <<EOF
storageBudget = "100%"
corsOrigins = ["$RAMET_TEST_PAGE_ORIGIN"]
EOF

status=$(ramet status --json)
field() { python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1" <<<"$status"; }
RAMET_URL=$(field url) RAMET_API_KEY=$(field apiKey)
export RAMET_URL RAMET_API_KEY

failed=()
for suite in "$@"; do
    began=$SECONDS
    (cd "$suite" && ./run.sh) || failed+=("$suite")
    echo "clients: $suite took $((SECONDS - began)) s"
done
if [ ${#failed[@]} -gt 0 ]; then
    tail -n 20 "$RAMET_HOME/daemon.log" >&2
    echo "clients: failed: ${failed[*]}" >&2
    exit 1
fi
