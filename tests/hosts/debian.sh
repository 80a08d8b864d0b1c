#!/bin/bash
# Usage: debian.sh qemu | bochs | linux-6.1 | linux-6.12
#
# Gets one part of the test hosts from Debian's archive, unless the cache has it, and prints its
# directory. It installs nothing, and needs no root: apt works on lists of its own.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}/hosts
part=${1:?name a part}
key=$(cat "$0" "$here/bochs.patch" | sha256sum | cut -c1-16)
result=$cache/$part-$key

mkdir -p "$cache"
exec 9>"$cache/$part.lock"
flock 9
if [ -d "$result" ]; then
    echo "$result"
    exit
fi

# Bochs cannot be built under a path with spaces, which the cache's may have.
work=$(mktemp -d /var/tmp/ramet-hosts.XXXXXX)
trap 'rm -rf "$work" "$result.partial"' EXIT
out=$result.partial
mkdir -p "$out" "$work/lists/partial" "$work/archives/partial"
cd "$work"

step() {
    "$@" >>"$work/log" 2>&1 || {
        tail -n 30 "$work/log" >&2
        echo "cannot get $part: '$*' failed" >&2
        exit 1
    }
}

# With no record of installed packages, apt downloads all that a package depends on.
apt() {
    apt-get --yes --no-install-recommends -o APT::Architecture=amd64 -o APT::Architectures=amd64 \
        -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 \
        -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State::Lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work" "$@"
}

# TYPE ARCHIVE SUITE
add_source() {
    local keys=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "$1 [signed-by=$keys] http://deb.debian.org/$2 $3 main" >>sources.list
}

# QEMU 10 gives guests XSAVE, AVX2 and protection keys. It comes with its libraries and its loader.
get_qemu() {
    add_source deb debian bookworm
    add_source deb debian bookworm-backports
    step apt update
    step apt install --download-only --target-release bookworm-backports qemu-system-x86
    for package in archives/*.deb; do
        step dpkg-deb --extract "$package" "$out"
    done
}

# Debian's binary has the debugger built in, which makes it too slow.
get_bochs() {
    add_source deb debian bookworm
    add_source deb-src debian bookworm
    step apt update
    step apt download bochsbios vgabios isolinux syslinux-common
    for package in ./*.deb; do
        step dpkg-deb --extract "$package" "$out"
    done
    step apt source --download-only bochs
    step tar --extract --file bochs_*.orig.tar.*
    echo "Building Bochs. This takes some minutes, once." >&2
    cd bochs-*/
    step patch --strip=1 --input="$here/bochs.patch"
    unset MAKEFLAGS MFLAGS MAKELEVEL
    step ./configure --with-nogui --disable-plugins --disable-docbook --disable-readline --enable-pci \
        --enable-cdrom --enable-cpu-level=6 --enable-x86-64 --enable-vmx=2 --enable-avx --enable-evex \
        --enable-cet --enable-protection-keys --enable-repeat-speedups --enable-fast-function-calls \
        --enable-handlers-chaining --enable-trace-linking CXXFLAGS=-O2 CFLAGS=-O2
    step make --jobs="$(nproc)" bochs
    cp bochs "$out/bochs"
}

# METAPACKAGE: its kernel as vmlinuz, and in modules/ what a host needs, numbered in loading order.
get_linux() {
    add_source deb debian bookworm
    add_source deb debian-security bookworm-security
    step apt update
    step apt download "$1"
    local package module number=100
    package=$(dpkg-deb --field "$1"_*.deb Depends | cut -d' ' -f1)
    step apt download "$package"
    step dpkg-deb --extract "$package"_*.deb root
    cp root/boot/vmlinuz-* "$out/vmlinuz"
    mkdir "$out/modules"
    for module in kvm-amd kvm-intel virtio_pci virtio_blk ata_piix sd_mod crc32c_generic ext4; do
        list_with_dependencies "$module"
    done | awk '!seen[$0]++' >modules
    while read -r module; do
        number=$((number + 1))
        xz --decompress --stdout --force "$module" >"$out/modules/$number-$(basename "${module%.xz}")"
    done <modules
}

# MODULE: prints its file after those that it depends on, or nothing if it is built in.
list_with_dependencies() {
    local file dependency
    file=$(find root -name "${1//[-_]/[-_]}.ko*" -print -quit)
    [ -n "$file" ] || return 0
    for dependency in $(xz --decompress --stdout --force "$file" | tr '\0' '\n' | sed -n 's/^depends=//p' | tr , ' '); do
        list_with_dependencies "$dependency"
    done
    echo "$file"
}

case $part in
    qemu) get_qemu ;;
    bochs) get_bochs ;;
    linux-6.1) get_linux linux-image-cloud-amd64 ;;
    linux-6.12) get_linux linux-image-6.12-cloud-amd64 ;;
    *) echo "there is no part called $part" >&2 && exit 2 ;;
esac
rm -rf "$cache/$part"-????????????????
mv -T "$out" "$result"
echo "$result"
