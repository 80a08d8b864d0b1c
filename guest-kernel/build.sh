#!/bin/bash
# Builds the guest kernel, unless the cache has it, and prints the directory
# that holds its `vmlinux` and `bzImage`.
#
# The source is the tarball named by RAMET_KERNEL_SOURCE, or else the newest
# that the distribution's linux-source package installed. The cache key is the
# hash of that tarball, the configuration fragments and this script.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}

fail() {
    echo "cannot build the guest kernel: $*" >&2
    exit 1
}

tarball=${RAMET_KERNEL_SOURCE:-}
if [ -z "$tarball" ] && [ -d /usr/src ]; then
    tarball=$(find /usr/src -maxdepth 2 -type f -name 'linux-source-6.*.tar.*' | sort -V | tail -n 1)
fi
[ -f "$tarball" ] ||
    fail "no source tarball${tarball:+ at $tarball}; install linux-source-6.12 or set RAMET_KERNEL_SOURCE"

key=$(cat "$tarball" "$here"/config/*.config "$0" | sha256sum | cut -c1-16)
result=$cache/kernel-$key
mkdir -p "$cache"
exec 9>"$cache/kernel.lock"
flock 9
if [ -d "$result" ]; then
    echo "$result"
    exit
fi

for tool in make gcc flex bison bc strip; do
    command -v "$tool" >/dev/null || fail "$tool is not installed"
done

# Kbuild cannot work under a path with spaces, which the cache's may have.
work=$(mktemp -d /var/tmp/ramet-kernel.XXXXXX)
trap 'rm -rf "$work" "$result.partial"' EXIT
echo "Building the guest kernel from $tarball. This takes some minutes, once." >&2
tar -xf "$tarball" -C "$work" --strip-components=1

# The caller may be make, whose flags are not meant for Kbuild.
unset MAKEFLAGS MFLAGS MAKELEVEL
export KBUILD_BUILD_USER=ramet KBUILD_BUILD_HOST=ramet KBUILD_BUILD_TIMESTAMP=1970-01-01
step() {
    (cd "$work" && "$@") >>"$work/log" 2>&1 || {
        tail -n 30 "$work/log" >&2
        fail "'$*' failed"
    }
}
cat "$here"/config/*.config >"$work/wanted"
step make tinyconfig
step scripts/kconfig/merge_config.sh -m .config wanted
step make olddefconfig
# Kconfig drops an option whose dependencies are unmet without a word.
missing=$(grep '^CONFIG_' "$work/wanted" | grep -vxFf "$work/.config" | xargs) || true
[ -z "$missing" ] || fail "this source does not give $missing"
step make -j"$(nproc)" bzImage

mkdir -p "$result.partial"
strip -o "$result.partial/vmlinux" "$work/vmlinux"
cp "$work/arch/x86/boot/bzImage" "$result.partial/bzImage"
cp "$work/.config" "$result.partial/config"
mv -T "$result.partial" "$result"
echo "$result"
