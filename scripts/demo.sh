#!/bin/bash
# Boots a VM, starts a process that counts in its memory, suspends and resumes
# the VM, and forks it three ways. Fails unless that one process goes on
# counting in all four VMs, and each VM has a disk of its own.
#
# Uses a data directory of its own, and removes it. RAMET names the executable.
# shellcheck disable=SC2016 # Single quotes hold what the guest's shell expands.
set -euo pipefail

ramet=${RAMET:-$(dirname "$0")/../target/release/ramet}
unset RAMET_URL RAMET_API_KEY
# /tmp is often in memory, and a suspended VM should be on a disk.
RAMET_HOME=$(mktemp -d "${TMPDIR:-/var/tmp}/ramet-demo.XXXXXX")
export RAMET_HOME

fail() {
    echo "demo failed: $*" >&2
    exit 1
}

vms=()
clean_up() {
    for vm in "${vms[@]}"; do "$ramet" vm delete "$vm" || true; done
    "$ramet" shutdown >/dev/null 2>&1 || true
    rm -rf "$RAMET_HOME"
}
trap clean_up EXIT

# step TITLE ARG...: runs ramet, prints how long it took, and leaves its output in $result.
step() {
    local title=$1 start=${EPOCHREALTIME//[!0-9]/}
    shift
    result=$("$ramet" "$@") || fail "cannot $title"
    printf '%-36s %7d ms\n' "$title" $(((${EPOCHREALTIME//[!0-9]/} - start) / 1000))
}

# The count is a shell variable. It is shown through a tmpfs, so it is never on the disk.
counter='
    mkdir -p /demo/memory && mount -t tmpfs memory /demo/memory && cd /demo/memory || exit
    echo before-the-fork >/demo/disk
    setsid sh -c '\''
        count=0
        while :; do count=$((count + 1)); echo $$ $count >new; mv new count; sleep 0.2; done
    '\'' </dev/null >/dev/null 2>&1 &
    until [ -e count ] && read -r pid count <count && [ "$count" -ge 5 ]; do sleep 0.1; done
    cat count'

# Sets $count to the VM's count, and fails unless it is the first counter's and at least $2.
read_count() {
    local reply pid
    reply=$("$ramet" vm exec "$1" 'cat /demo/memory/count') || fail "cannot read the count of $1"
    read -r pid count <<<"$reply"
    [ "$pid" = "$first_pid" ] || fail "the counter of $1 is process $pid, not $first_pid"
    [ "$count" -ge "$2" ] || fail "the count of $1 fell from $2 to $count"
}

# Sets $count to the VM's count once that has passed $2.
await_count_beyond() {
    for _ in {1..50}; do
        read_count "$1" "$2"
        if [ "$count" -gt "$2" ]; then return; fi
        sleep 0.2
    done
    fail "the count of $1 stands still at $count"
}

step "start the daemon" status
step "create a VM" vm create --name parent
vms=(parent)
step "start a counter, and let it reach 5" vm exec parent "$counter"
read -r first_pid count <<<"$result"
echo "    process $first_pid has counted to $count"

step "suspend the VM" vm suspend parent
"$ramet" vm inspect parent --json | grep '"state": *"suspended"' >/dev/null || fail "the VM is not suspended"
step "resume it" vm start parent
read_count parent "$count"
await_count_beyond parent "$count"
echo "    process $first_pid goes on: $count"

before_fork=$count
step "fork it three ways" vm fork parent --count 3
mapfile -t -O 1 vms <<<"$result"
[ ${#vms[@]} = 4 ] || fail "the fork made $((${#vms[@]} - 1)) VMs"

# All four write before any reads, and each reads from its disk, not from its cache.
for vm in "${vms[@]}"; do
    "$ramet" vm exec "$vm" -- sh -c 'echo "$0" >>/demo/disk && sync && echo 3 >/proc/sys/vm/drop_caches' "$vm" ||
        fail "cannot write to the disk of $vm"
done

row() { printf '%-17s %-6s %-12s %s\n' "$@"; }
echo
row VM PID COUNT "/demo/disk"
for vm in "${vms[@]}"; do
    read_count "$vm" "$before_fork"
    earlier=$count
    await_count_beyond "$vm" "$earlier"
    disk=$("$ramet" vm exec "$vm" 'xargs </demo/disk') || fail "cannot read the disk of $vm"
    row "$vm" "$first_pid" "$earlier, $count" "$disk"
    [ "$disk" = "before-the-fork $vm" ] || fail "the disk of $vm is not its own"
done
echo
echo "One process now counts in four VMs, and each has its own disk."
