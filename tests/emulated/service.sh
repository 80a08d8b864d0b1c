#!/bin/sh
# Usage: service.sh IMAGE PROGRAMS PACKAGING DATA
#
# Installs the packaged service in a copy of the debian image, and becomes that image's systemd. Run it
# as root, in new namespaces for processes and mounts. DATA becomes the service's data directory.
set -eu

work=$(mktemp -d)
root=$work/root
mkdir "$work/image" "$work/changes" "$work/overlay" "$root"
mount -o loop,ro,noload "$1" "$work/image"
mount -t overlay -o "lowerdir=$work/image,upperdir=$work/changes,workdir=$work/overlay" overlay "$root"

mkdir -p "$root/opt/ramet" "$root/var/lib/ramet"
mount --bind "$2" "$root/opt/ramet"
mount --bind "$4" "$root/var/lib/ramet"
mount --rbind /dev "$root/dev"
ln -s /opt/ramet/ramet "$root/usr/bin/ramet"
cp "$3/ramet.service" "$root/usr/lib/systemd/system"
cp "$3/default" "$root/etc/default/ramet"
chroot "$root" sh -s configure <"$3/postinst.sh"
# The image has no udev to do this.
chroot "$root" sh -c 'chgrp kvm /dev/kvm && chmod 660 /dev/kvm'

echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/machine
echo $$ >/sys/fs/cgroup/machine/cgroup.procs
cd "$root"
mount --move . /
exec unshare --cgroup chroot . sh -ec '
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec env -i container=test /usr/lib/systemd/systemd --unit=ramet.service'
