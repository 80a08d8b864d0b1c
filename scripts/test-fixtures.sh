#!/bin/bash
# Usage: test-fixtures.sh postgres|docker|node...
#
# Builds what the slow tests run in their guests, and prints the path of each:
#
#   postgres  a root file system with a cluster that is ready to start, and no init
#   docker    a root file system with systemd and Docker
#   node      a directory of the packages of Node.js and of all that it needs
#
# Installing these in an emulated guest would take hours. They come from the
# host's Debian mirror, and are cached by the hash of their recipes. It needs
# mmdebstrap, and for a user other than root, uidmap and a range in /etc/subuid.
set -euo pipefail
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin

cache=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}/test-fixtures

# TARGET OPTION...
bootstrap() {
    local mirror
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mmdebstrap --quiet --format=tar --architectures=amd64 \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*/*' \
        "${@:2}" trixie "$1" ${mirror:+"$mirror"}
}

# shellcheck disable=SC2016 # mmdebstrap gives each hook the root as $1
make_postgres() {
    # The libraries that are left out serve only the compiler of queries, and are half of the size.
    bootstrap "$1" --variant=apt --include=postgresql-17 \
        --dpkgopt='path-exclude=/usr/lib/*/libLLVM*' --dpkgopt='path-exclude=/usr/lib/*/libz3*' \
        --dpkgopt='path-exclude=/usr/lib/postgresql/17/lib/bitcode/*' \
        --essential-hook='mkdir "$1/etc/postgresql-common"' \
        --essential-hook='echo "create_main_cluster = false" >"$1/etc/postgresql-common/createcluster.conf"' \
        --customize-hook='chroot --userspec=postgres:postgres "$1" /usr/lib/postgresql/17/bin/initdb \
            --pgdata=/var/lib/postgresql/data --auth=trust --data-checksums --no-sync --locale=C.UTF-8 \
            --set=jit=off --set=shared_buffers=16MB --set=unix_socket_directories=/tmp >/dev/null'
}

# shellcheck disable=SC2016 # as above
make_docker() {
    bootstrap "$1" --variant=apt --include=systemd,systemd-sysv,dbus,docker.io,docker-cli \
        --customize-hook='chroot "$1" systemctl --quiet mask getty.target serial-getty@.service \
            ldconfig.service modprobe@.service systemd-firstboot.service systemd-hwdb-update.service \
            systemd-journal-catalog-update.service systemd-modules-load.service systemd-sysusers.service \
            apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer' \
        --customize-hook='echo DefaultTimeoutStartSec=infinity >>"$1/etc/systemd/system.conf"'
}

make_node() {
    mkdir "$1"
    (cd "$1" && bootstrap /dev/null --variant=extract --include=nodejs \
        --extract-hook='sync-out /var/cache/apt/archives .')
    find "$1" -mindepth 1 ! -name '*.deb' -delete
    compgen -G "$1/nodejs_*.deb" >/dev/null
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
for name in "$@"; do
    recipe=$(declare -f bootstrap "make_$name") || { echo "there is no fixture named $name" >&2; exit 2; }
    fixture=$cache/$name-$(sha256sum <<<"$recipe" | cut -c1-16)
    if [ ! -e "$fixture" ]; then
        echo "Building the fixture $name" >&2
        rm -rf "$fixture.partial"
        "make_$name" "$fixture.partial" >&2
        mv -T "$fixture.partial" "$fixture"
    fi
    echo "$fixture"
done
