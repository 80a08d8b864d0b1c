#!/bin/bash
# Usage: copyright.sh DIRECTORY
#
# Writes into DIRECTORY what the package holds of others' work, on what terms, and from which source:
# `copyright`, and their own notices under `licenses/`. Run it in the checkout, after make.
set -euo pipefail
export LC_ALL=C

out=$1
mkdir -p "$out/licenses"

# FILE: the installed package that has it. dpkg may know a file in /usr by its name outside.
owner() {
    local path
    path=$(realpath "$1")
    { dpkg-query --search "$path" || dpkg-query --search "${path#/usr}"; } 2>/dev/null |
        sed -n '/^diversion /!{s/: .*//p;q}'
}

# FILE...: a line for the source of each. Copies the notices of those that are from packages.
sources() {
    local file package
    for file; do
        if package=$(owner "$file") && [ -n "$package" ]; then
            dpkg-query --show --showformat '  ${source:Package} ${source:Version}\n' "$package"
            dpkg-query --show --showformat '${Built-Using}\n' "$package" | sed '/^$/d; s/^/    built using /'
            package=${package%:*}
            if [ -e "/usr/share/doc/$package/copyright" ]; then
                cp "/usr/share/doc/$package/copyright" "$out/licenses/$package"
            fi
        else
            echo "  the file ${file##*/}, whose SHA-256 is $(sha256sum <"$file" | cut -d ' ' -f 1)"
        fi
    done | awk '!seen[$0]++'
}

# The same choices as guest-kernel/build.sh and guest-agent/build.sh make.
kernel=${RAMET_KERNEL_SOURCE:-$(find /usr/src -maxdepth 2 -type f -name 'linux-source-6.*.tar.*' | sort -V | tail -n 1)}
busybox=${RAMET_BUSYBOX:-$(command -v busybox)}
lent=("$(command -v rsync)" "$(command -v scp)")
mapfile -t libraries < <(ldd "${lent[@]}" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u)

cat >"$out/copyright" <<EOF
Ramet is licensed under the Apache License 2.0: /usr/share/common-licenses/Apache-2.0.

The package also holds the works below, with their own notices in licenses/. Each
NAME VERSION is a source package of $(sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release), which
"apt-get source NAME=VERSION" fetches. Whoever passes this package on must offer
the sources of the works under the GPL and the LGPL with it.

/usr/lib/ramet/guest/vmlinux and bzImage are Linux, under the GNU General Public
License, version 2 only: /usr/share/common-licenses/GPL-2. They are built without
changes, by guest-kernel/build.sh and with guest-kernel/config/ here, from:
$(sources "$kernel")

The images in /usr/lib/ramet/guest/images.tar, and lent-sh.tar, hold BusyBox, under
the GNU General Public License, version 2 only. It is the unchanged program of:
$(sources "$busybox")

/usr/lib/ramet/guest/lent-rsync.tar holds rsync, under the GNU General Public
License, version 3: /usr/share/common-licenses/GPL-3. lent-scp.tar holds OpenSSH's
scp, under BSD licences. They and their libraries are the unchanged files of:
$(sources "${lent[@]}" "${libraries[@]}")

Ramet's programs, and its agent in /usr/lib/ramet/guest/initrd, are linked statically
with the Rust crates in licenses/crates, and with the GNU C Library, under the GNU
Lesser General Public License, version 2.1: /usr/share/common-licenses/LGPL-2.1. That is:
$(sources "$(gcc -print-file-name=libc.a)")

The libraries of the web page are listed in /usr/lib/ramet/ui/licenses.txt.
EOF

mkdir -p "$out/guest-kernel"
cp -r guest-kernel/build.sh guest-kernel/config "$out/guest-kernel"

shopt -s nullglob nocaseglob
cargo tree --locked --workspace --exclude ramet-tests --edges normal,no-proc-macro --prefix none --format '{p} {l}' |
    sed '/^ramet/d; /^$/d; s/ (\*)$//' | sort -u | while read -r name version license; do
    printf '======== %s %s: %s\n\n' "$name" "$version" "$license"
    for notice in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{licen[cs]e,copying,copyright,notice}*; do
        if [ -f "$notice" ]; then cat "$notice" && echo; fi
    done
done >"$out/licenses/crates"
gzip -9n "$out"/licenses/*
