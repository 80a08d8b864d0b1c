#!/bin/bash
# Runs agent.sh in a VM, kills the VM's process three times and the daemon once, and prints the VM's
# history when the agent has finished. Any options are for `ramet vm history`.
#
# Uses a data directory of its own, and removes it. Where no guest runs natively, the processes to
# kill are in an emulated host, so run it there: ramet on-kvm -- docs/examples/durable-agent/run.sh
set -euo pipefail

here=$(dirname "$0")
ramet=${RAMET:-$here/../../../target/release/ramet}
unset RAMET_URL RAMET_API_KEY
RAMET_HOME=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-agent.XXXXXX")
export RAMET_HOME

clean_up() {
    "$ramet" vm delete agent 2>/dev/null || true
    "$ramet" shutdown >/dev/null 2>&1 || true
    rm -rf "$RAMET_HOME"
}
trap clean_up EXIT

serve() {
    exec 3< <(exec "$ramet" serve 2>>"$RAMET_HOME/daemon.log")
    daemon=$!
    read -r _ <&3
}

# await KIND TEXT [COUNT]: until the history has that many such events.
await() {
    until (($("$ramet" vm history agent --kind "$1" | grep -cw "$2") >= ${3:-1})); do
        ((SECONDS < 900)) || { echo "the agent did not get to: $2" >&2 && exit 1; }
        sleep 1
    done
}

crashes=0
kill_vmm() {
    echo "killing the VM's process" >&2
    kill -KILL "$("$ramet" vm inspect agent | awk '$1 == "pid" { print $2 }')"
    await recovered recovered $((++crashes))
}

serve
if [ -d "$RAMET_HOME/emulated" ]; then
    echo "no guest runs natively here; use: ramet on-kvm -- $0" >&2
    exit 1
fi
"$ramet" vm create --name agent --memory 128M --disk 64M --checkpoint-every 2 >&2
"$ramet" vm cp "$here/agent.sh" agent:/root/agent.sh
"$ramet" vm exec agent --detach -- sh /root/agent.sh >&2

await progress "step 4" && kill_vmm
await progress "step 8" && kill_vmm
await progress "step 12"
echo "killing the daemon" >&2
kill -KILL "$daemon"
wait "$daemon" 2>/dev/null || true
serve
await progress "step 15" && kill_vmm
await progress finished
"$ramet" vm history agent "$@"
