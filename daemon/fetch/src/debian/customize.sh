#!/bin/sh
# Usage: customize.sh ROOT
#
# Turns what mmdebstrap installed in ROOT into the `debian` image.
set -eu
cd "$1"

# Nothing of the host that built it stays. An empty machine-id, unlike a
# missing one, is filled in without the work of a first boot.
rm -f etc/apt/sources.list etc/apt/sources.list.d/* etc/apt/apt.conf.d/99mmdebstrap \
    etc/dpkg/dpkg.cfg.d/99mmdebstrap \
    etc/hostname etc/resolv.conf etc/machine-id var/lib/dbus/machine-id var/lib/systemd/random-seed
find var/log var/lib/apt/lists var/cache/apt -type f -delete
: >etc/machine-id
ln -s /etc/machine-id var/lib/dbus/machine-id
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >etc/hosts
echo LANG=C.UTF-8 >etc/locale.conf

cat >etc/apt/sources.list.d/debian.sources <<END
Types: deb
URIs: http://deb.debian.org/debian
Suites: trixie trixie-updates
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg

Types: deb
URIs: http://deb.debian.org/debian-security
Suites: trixie-security
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
END
echo 'Acquire::Languages "none";' >etc/apt/apt.conf.d/50ramet

# The directories stay, since packages put links in them.
find usr/share/info usr/share/man ! -type d -delete
find usr/share/doc -type f ! -name copyright -delete
find usr/share/locale -name '*.mo' -delete

mask() {
    directory=etc/systemd/$1
    shift
    mkdir -p "$directory"
    for name; do ln -sfn /dev/null "$directory/$name"; done
}

# The agent mounts the root and seeds the random generator. The kernel has no
# modules, and nobody logs in at the console.
mask system getty.target getty-static.service console-getty.service serial-getty@.service \
    modprobe@.service kmod-static-nodes.service systemd-modules-load.service \
    systemd-remount-fs.service systemd-random-seed.service systemd-firstboot.service systemd-pstore.service \
    systemd-tmpfiles-setup-dev-early.service systemd-tmpfiles-setup-dev.service sys-fs-fuse-connections.mount
rm -rf etc/systemd/system/getty.target.wants
for generator in usr/lib/systemd/system-generators/*; do
    case ${generator##*/} in
    systemd-fstab-generator | systemd-sysv-generator | systemd-rc-local-generator) ;;
    *) mask system-generators "${generator##*/}" ;;
    esac
done
# D-Bus still starts it for whoever asks.
mask system/multi-user.target.wants systemd-logind.service
ln -sfn /usr/lib/systemd/system/multi-user.target etc/systemd/system/default.target

# These would all fire in each VM that wakes from a long suspend.
mask system apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer \
    e2scrub_all.timer e2scrub_reap.service systemd-tmpfiles-clean.timer
rm -rf etc/systemd/system/timers.target.wants

# Commands run while systemd still starts, so it must neither cover nor empty /tmp.
mask system tmp.mount
mkdir -p etc/tmpfiles.d etc/systemd/system.conf.d etc/systemd/journald.conf.d
printf 'd %s 1777 root root -\n' /tmp /var/tmp >etc/tmpfiles.d/tmp.conf

# Each character on the console is an exit from the guest.
printf '[Manager]\nShowStatus=error\n' >etc/systemd/system.conf.d/ramet.conf
printf '[Journal]\nSystemMaxUse=128M\nReadKMsg=no\nAudit=\n' >etc/systemd/journald.conf.d/ramet.conf

# Else the first boot rebuilds caches that are already right.
chroot . /usr/bin/journalctl --update-catalog
chroot . /usr/lib/systemd/systemd-update-done
