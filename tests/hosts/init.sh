#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a test host. It runs /script with Ramet's disk at /disk.
# The script's output goes to the second serial port, and then one line with its status.

/bin/busybox mkdir -p /proc /sys /dev /disk /tmp /var/tmp /etc
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ip link set lo up

# The KVM of the other maker refuses to load.
for module in /modules/*; do insmod "$module" 2>/dev/null; done
until [ -b /dev/vda ] || [ -b /dev/sda ]; do sleep 0.1; done
mount -t ext4 /dev/[sv]da /disk

export PATH=/disk/programs:/bin HOME=/disk RAMET_HOME=/disk/home RAMET_CHECK_SEALS=1
stty -F /dev/ttyS1 115200 raw clocal
sh -e /script >/tmp/output
status=$?
[ $status = 0 ] || tail -n 20 "$RAMET_HOME"/*.log "$RAMET_HOME"/vms/*/console.log
ramet shutdown
umount /disk

# An oops, a warning or a soft lockup in the host's own kernel is a failure too.
[ $(($(cat /proc/sys/kernel/tainted) & (1 << 7 | 1 << 9 | 1 << 14))) = 0 ] || status=tainted
{
    cat /tmp/output
    echo "ended with status $status."
} >/dev/ttyS1
sleep 1000
