#!/bin/bash
# Usage: lifecycle.sh
#
# Creates, forks and resumes a VM with the `ramet` on the PATH, in the new data directory RAMET_HOME.
# In between it ends the daemon by SIGTERM, as systemd and Kubernetes do.
# shellcheck disable=SC2016 # Single quotes hold what the guest's shell expands.
set -euo pipefail

fail() {
    echo "failed: $*" >&2
    exit 1
}

daemon=
trap '[ -z "$daemon" ] || { kill "$daemon" && wait "$daemon"; }' EXIT

start() {
    mkfifo "$RAMET_HOME.ready"
    ramet serve --listen 127.0.0.1:0 >"$RAMET_HOME.ready" &
    daemon=$!
    read -r RAMET_URL <"$RAMET_HOME.ready" || fail "the daemon did not start"
    rm "$RAMET_HOME.ready"
    RAMET_API_KEY=$(<"$RAMET_HOME/api-key")
    export RAMET_URL RAMET_API_KEY
}

stop() {
    local pid=$daemon
    daemon=
    unset RAMET_URL RAMET_API_KEY
    kill -TERM "$pid"
    wait "$pid" || fail "the daemon ended with status $?"
}

start
curl --fail --silent --show-error --noproxy '*' --output /dev/null "$RAMET_URL/ui/page.js" || fail "there is no web page"
ramet vm create --name parent --memory 128M >/dev/null
# A tmpfs, so that a VM which has booted again cannot pass.
ramet vm exec parent 'mount -t tmpfs memory /mnt && { sleep 1000 >/dev/null 2>&1 & echo $! >/mnt/pid; }'
child=$(ramet vm fork parent)
stop

start
for vm in parent "$child"; do
    [[ $(ramet vm inspect "$vm" --json) == *'"state": "suspended"'* ]] || fail "SIGTERM did not suspend $vm"
    ramet vm start "$vm" >/dev/null
    [ "$(ramet vm exec "$vm" 'cat "/proc/$(cat /mnt/pid)/comm"')" = sleep ] || fail "$vm has lost its process"
    ramet vm delete "$vm" >/dev/null
done
stop
echo "A VM was created, forked, suspended by SIGTERM and resumed."
