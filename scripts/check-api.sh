#!/bin/bash
# Sends generated requests to a daemon with a real VM, and fails on a server error or on a reply
# that docs/openapi.json does not describe. Arguments are passed on to `schemathesis run`.
#
# The daemon has a data directory of its own, and a network with nothing in it but loopback, so that
# no generated image name or URL reaches anything. RAMET names the executable.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
ramet=$(realpath "${RAMET:-$root/target/release/ramet}")
tools=$("$root/scripts/python-tool.sh" schemathesis 4.32.5)
PATH=$PATH:/usr/sbin:/sbin

if [ "${1:-}" != --isolated ]; then
    namespaces=(--net)
    [ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)
    exec unshare "${namespaces[@]}" "$0" --isolated "$@"
fi
shift
if [ "$(ip -oneline link | grep -vc 'state DOWN')" != 0 ]; then
    echo "--isolated is this script's own option, for a new network namespace" >&2
    exit 2
fi
ip link set lo up

unset RAMET_URL RAMET_API_KEY {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
work=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-api.XXXXXX")
export RAMET_HOME=$work/home DOCKER_CONFIG=$work
trap '"$ramet" shutdown >/dev/null 2>&1 || true; rm -rf "$work"' EXIT
cd "$work"
mkdir home
# Generated creates and forks that would be large are refused, and so take no time.
echo 'memoryBudget = "500M"' >home/config.toml

"$ramet" vm create --name target --memory 128M --disk 64M >/dev/null
# So that no start waits for the signal.
"$ramet" vm exec target -- ramet-guest ready
"$ramet" vm snapshot target --name target >/dev/null
status() { "$ramet" status --json | "$tools/python" -c "import json, sys; print(json.load(sys.stdin)['$1'])"; }
CHECK_URL=$(status url) CHECK_KEY=$(status apiKey)
export CHECK_URL CHECK_KEY

# Left out: the end of the daemon, and the replies that need have no end.
SCHEMATHESIS_HOOKS=$root/scripts/check_api_hooks.py PYTHONDONTWRITEBYTECODE=1 \
    "$tools/schemathesis" run "$root/docs/openapi.json" \
    --url "$CHECK_URL" --header "Authorization: Bearer $CHECK_KEY" \
    --exclude-path-regex '^/v1/(shutdown|events|vms/\{id\}/watch-files)$' \
    --checks not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance \
    --phases fuzzing --seed 1 --max-examples 12 --generation-database none --no-shrink --continue-on-failure \
    --suppress-health-check all --request-timeout 300 "$@" || {
    tail -n 20 home/daemon.log >&2
    exit 1
}
