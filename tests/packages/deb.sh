#!/bin/bash
# Usage: deb.sh PACKAGE
#
# Unpacks the .deb into a scratch root, checks its files, and runs VMs from there: without root, with
# an empty cache, and with nothing of the checkout in reach. It installs nothing.
set -euo pipefail

fail() {
    echo "failed: $*" >&2
    exit 1
}

here=$(dirname "$0")
work=$(mktemp -d /var/tmp/ramet-deb.XXXXXX)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
root=$work/root
dpkg-deb --extract "$1" "$root"

[ "$(du -sm "$root" | cut -f 1)" -lt 200 ] || fail "the package takes over 200 MiB"
zgrep -q count "$root/usr/share/man/man1/ramet-vm-fork.1.gz" || fail "vm fork has no man page"
# shellcheck disable=SC2016 # The inner shell expands them.
offered=$(bash -c '. "$0"; COMP_WORDS=(ramet vm fo) COMP_CWORD=2; _ramet ramet fo vm; echo "${COMPREPLY[*]}"' \
    "$root/usr/share/bash-completion/completions/ramet")
[ "$offered" = fork ] || fail "bash completes 'ramet vm fo' with '$offered'"
for heading in 'are Linux' 'hold BusyBox'; do
    sed -n "/$heading/,/^\$/p" "$root/usr/share/doc/ramet/copyright" | grep '^  [a-z].* [0-9a-f]' >/dev/null ||
        fail "the copyright file names no source where it says '$heading'"
done
if command -v systemd-analyze >/dev/null; then
    sed "s|^ExecStart=|&$root|" "$root/usr/lib/systemd/system/ramet.service" >"$work/ramet.service"
    # It only warns of a key that it does not know. What it says of the host's own units is not ours.
    faults=$(systemd-analyze verify --man=no "$work/ramet.service" 2>&1 | grep ramet) || true
    [ -z "$faults" ] || fail "$faults"
fi

install -m 755 "$here/lifecycle.sh" "$work"
mkdir "$work/home"
unprivileged=()
if [ "$(id -u)" = 0 ]; then
    chown 65534:65534 "$work/home"
    kvm=$(getent group kvm | cut -d : -f 3) || true
    unprivileged=(setpriv --reuid 65534 --regid 65534 --groups "${kvm:-65534}")
fi
# A user who may not open /dev/kvm has to ask for an emulated host.
emulate=$("${unprivileged[@]}" sh -c '[ -w /dev/kvm ] || echo 1')
"$here/apart.sh" "${unprivileged[@]}" env --ignore-environment PATH="$root/usr/bin:/usr/bin:/bin" \
    RAMET_EMULATE="$emulate" \
    HOME="$work/home" RAMET_HOME="$work/home/data" RAMET_EMULATOR_MEMORY="${RAMET_EMULATOR_MEMORY:-}" \
    timeout 900 "$work/lifecycle.sh"
