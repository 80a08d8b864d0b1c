#!/bin/bash
# Installs the Debian or Ubuntu packages that the build needs and this machine
# lacks, and any that the arguments name. With none lacking it needs no root.
set -euo pipefail

wanted=(
    gcc libc6-dev make                        # Rust's linker, and SQLite
    bc bison flex libelf-dev bzip2 xz-utils   # the guest kernel
    binutils busybox-static e2fsprogs         # the initrd and the default image
    rsync openssh-client                      # lent to guests that lack them
    qemu-system-x86                           # the emulated host, and the benchmarks' baseline
    curl                                      # the examples in the docs
    git ca-certificates                       # repositories and registries
    mmdebstrap uidmap debian-archive-keyring  # the debian image
    iproute2                                  # the networks of the tests and benchmarks
    "$@"
)

say() { echo "$*" >&2; }

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu, so nothing is installed for you. You need the likes of:"
    say "  ${wanted[*]}, and RAMET_KERNEL_SOURCE set to a tarball of Linux 6.12."
    exit
fi

installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' "${wanted[@]}" 2>/dev/null || true)
lacking=()
for package in "${wanted[@]}"; do
    grep -qxF "installed $package" <<<"$installed" || lacking+=("$package")
done
lacks_source=false
if [ -z "${RAMET_KERNEL_SOURCE:-}" ] && ! compgen -G '/usr/src/linux-source-6.*.tar.*' >/dev/null; then
    lacks_source=true
fi
[ ${#lacking[@]} -gt 0 ] || $lacks_source || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if [ "$(id -u)" != 0 ]; then
    names=${lacking[*]}
    if $lacks_source; then names+=" linux-source"; fi
    if ! command -v sudo >/dev/null; then
        say "cannot install packages without sudo; as root, run $0, or install: $names"
        exit 1
    fi
    say "Using sudo to install: $names"
    apt=(sudo "${apt[@]}")
fi

# One broken repository fails the update, but need not fail the installation.
"${apt[@]}" update || say "Going on with the package lists that there are."
if $lacks_source; then
    if [ -n "$(apt-cache search --names-only '^linux-source-6\.12$')" ]; then
        lacking+=(linux-source-6.12)
    else
        lacking+=(linux-source)
    fi
fi
say "Installing ${lacking[*]}"
"${apt[@]}" install --yes --no-install-recommends "${lacking[@]}"
