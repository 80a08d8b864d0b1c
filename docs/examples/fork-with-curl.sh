#!/bin/bash
# Usage: fork-with-curl.sh [DIRECTORY]
#
# Boots a guest that counts on its console, snapshots it, restores the snapshot
# and forks the restored VM, with only ramet-vmm and curl. DIRECTORY holds
# ramet-vmm and guest/, and is by default where make leaves them. Where KVM
# does not work, run this under `ramet on-kvm --`.
set -euo pipefail

programs=$(realpath "${1:-$(dirname "$0")/../../target/x86_64-unknown-linux-gnu/release}")
work=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-example.XXXXXX")
# A VMM takes relative paths from its working directory, so none needs quoting in JSON.
cd "$work"
ln -s "$programs/guest" guest

# get VM ROUTE, and post VM ROUTE JSON
get() { curl -sS --fail-with-body --max-time 120 --unix-socket "$1.sock" "http://vmm/$2" "${@:3}"; }
post() { reply=$(get "$1" "$2" --data "$3") || { echo "$reply" >&2 && return 1; }; }

clean_up() {
    for vm in forked restored booted; do
        if [ -S $vm.sock ]; then post $vm kill '{}' || true; fi
    done
    rm -rf "$work"
}
trap clean_up EXIT

# ramet-vmm prints a line once it listens.
start() { read -r _ < <(exec "$programs/ramet-vmm" --socket "$work/$1.sock" --dir "$1"); }

# Prints the first three numbers on a VM's console.
show() {
    for _ in {1..600}; do
        mapfile -t counts < <(get "$1" console | sed -n 's/^count \([0-9]*\)\r$/\1/p')
        if [ ${#counts[@]} -ge 3 ]; then
            echo "$1: ${counts[*]:0:3}"
            return
        fi
        sleep 0.2
    done
    echo "$1 does not count" >&2
    return 1
}

# With no initrd the kernel mounts the disk as its root, and init can be any program on it.
start booted
# shellcheck disable=SC2016 # The guest's shell expands these.
post booted boot '{
    "kernel": "guest/vmlinux",
    "disk": "guest/default-small.img",
    "memory": "128M",
    "args": "init=/bin/sh -- -c \"while :; do n=$((n + 1)); echo count $n; sleep 0.2; done\""
}'
show booted

post booted snapshot '{"path": "snapshot"}'
start restored
post restored restore '{"snapshot": "snapshot"}'
show restored

post restored fork '{"children": [{"socket": "forked.sock", "dir": "forked"}]}'
show forked
