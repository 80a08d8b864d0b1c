#!/bin/bash
# Usage: build.sh AGENT DIRECTORY
#
# Puts into DIRECTORY what a guest boots from, besides its kernel:
#
#   initrd             AGENT, the ramet-guest program, as /init
#   default.img        the default image: BusyBox on a sparse ext4 of 8 GiB
#   default-small.img  the same at 64 MiB, for smaller disks
#   lent-*.tar         this machine's rsync, scp and BusyBox, for SSH to images without them
#
# At boot the agent grows the file system to its disk. No file has write
# permission, which lets the VMM link it rather than copy it. The images are
# cached by the hash of their inputs. RAMET_BUSYBOX names a static BusyBox.
set -euo pipefail
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "cannot build the guest's files: $*" >&2
    exit 1
}

[ $# -eq 2 ] || fail "usage: $0 AGENT DIRECTORY"
agent=$1
output=$2
[ -f "$agent" ] || fail "there is no agent at $agent"
here=$(cd "$(dirname "$0")" && pwd)
cache=${RAMET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ramet}
busybox=${RAMET_BUSYBOX:-$(command -v busybox)} || fail "install busybox-static"
for tool in mke2fs debugfs strip readelf ldd rsync scp; do
    command -v "$tool" >/dev/null || fail "$tool is not installed"
done
[[ $(readelf -l "$busybox") != *INTERP* ]] || fail "$busybox is not static; install busybox-static"

mkdir -p "$cache" "$output"
work=$(mktemp -d "$cache/guest.XXXXXX")
trap 'rm -rf "$work"' EXIT

pad() {
    head -c $(((4 - $1 % 4) % 4)) /dev/zero
}

# NAME MODE CONTENT [MAJOR MINOR], in cpio's "newc" format. cpio itself could
# pack a device only if root made one, and would record this machine's times.
cpio_entry() {
    local size
    size=$(stat -Lc %s "$3")
    printf '070701'
    printf '%08X' 0 "$2" 0 0 1 0 "$size" 0 0 "${4:-0}" "${5:-0}" $((${#1} + 1)) 0
    printf '%s\0' "$1"
    pad $((110 + ${#1} + 1))
    cat "$3"
    pad "$size"
}

make_initrd() {
    strip -o "$work/init" "$agent"
    cpio_entry dev 040755 /dev/null
    cpio_entry dev/console 020600 /dev/null 5 1
    # A Rust program aborts if it has neither a console nor this.
    cpio_entry dev/null 020666 /dev/null 1 3
    cpio_entry init 0100755 "$work/init"
    cpio_entry 'TRAILER!!!' 0 /dev/null
}

# Commands for debugfs, which makes files that belong to root without being root.
image_commands() {
    local name
    printf 'mkdir %s\n' bin dev etc home mnt opt proc root run sbin sys tmp \
        usr usr/bin usr/sbin usr/local usr/local/bin var var/log var/tmp
    printf 'set_inode_field %s mode %s\n' root 040700 tmp 041777 var/tmp 041777
    printf 'symlink %s %s\n' var/run /run etc/mtab /proc/self/mounts \
        etc/hostname /proc/sys/kernel/hostname usr/bin/env /bin/busybox
    printf '%s\n' 'cd /etc'
    for name in "$here"/etc/*; do
        printf 'write %s %s\nset_inode_field %s mode 0100644\n' "etc/${name##*/}" "${name##*/}" "${name##*/}"
    done
    printf '%s\n' 'cd /bin' 'write busybox busybox' 'set_inode_field busybox mode 0100755'
    "$busybox" --list | grep -vx busybox | sed 's/.*/symlink & busybox/'
}

# NAME SIZE INODES JOURNAL_MIB
make_image() {
    local uuid=72616d65-7400-4000-8000-000000000001
    truncate -s "$2" "$work/raw"
    # meta_bg lets the file system grow without blocks reserved for that. Inode
    # tables and the journal are marked as zeroed now, so no guest writes them.
    MKE2FS_CONFIG=$work/mke2fs.conf mke2fs -q -F -t ext4 -T default -b 4096 -I 256 -N "$3" -m 0 -J size="$4" -U $uuid \
        -O none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,meta_bg \
        -O sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum \
        -E lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0,hash_seed=$uuid "$work/raw"
    # debugfs exits with 0 whatever happens, and prints its version and its errors.
    (cd "$work" && debugfs -w -f commands raw 2>&1 >/dev/null) | sed 1d >"$work/errors"
    [ ! -s "$work/errors" ] || fail "debugfs: $(head -n 1 "$work/errors")"
    cp --sparse=always "$work/raw" "$work/images/$1"
    chmod 444 "$work/images/$1"
    rm "$work/raw"
}

# NAME: an archive to unpack in a guest's /run. The program comes with its own loader and
# libraries, so it runs in any image. Its launcher is last, and so shows that all is there.
make_lent() {
    local root=$work/lent-$1 program
    mkdir -p "$root/ramet/bin" "$root/ramet/lent/$1"
    if [ "$1" = sh ]; then
        cp "$busybox" "$root/ramet/bin/sh"
    else
        program=$(command -v "$1")
        cp -L "$program" "$root/ramet/lent/$1/$1"
        cp -L "$(readelf -l "$program" | sed -n 's/.*interpreter: \(.*\)]/\1/p')" "$root/ramet/lent/$1/ld.so"
        ldd "$program" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | xargs -d '\n' cp -L -t "$root/ramet/lent/$1"
        echo '#!/run/ramet/bin/ramet-guest lent' >"$root/ramet/bin/$1"
    fi
    (cd "$root" && echo ramet && find ramet/lent | sort && find ramet/bin | sort) |
        tar -cf "$work/lent-$1.tar" -C "$root" --no-recursion --mode=u=rwx,go=rx,a-s --mtime=@0 -T -
}

# Never writes into a file that a VM may have linked.
install_file() {
    local target=$output/${1##*/}
    cp --sparse=always --remove-destination "$1" "$target.partial"
    chmod 444 "$target.partial"
    mv -f "$target.partial" "$target"
}

key=$(cat "$busybox" "$here"/etc/* "$0" | sha256sum | cut -c1-16)
images=$cache/image-$key
exec 9>"$cache/image.lock"
flock 9
if [ ! -d "$images" ]; then
    export E2FSPROGS_FAKE_TIME=1700000000
    mkdir "$work/images"
    # In place of this machine's defaults, which may be ones that the guest's kernel lacks.
    printf '[fs_types]\next4 = {\nblocksize = 4096\n}\n' >"$work/mke2fs.conf"
    cp "$busybox" "$work/busybox"
    cp -r "$here/etc" "$work/etc"
    image_commands >"$work/commands"
    # Both have 8192 inodes in a group, and so one for each 16 KiB at any size.
    make_image default.img 8G 524288 64
    make_image default-small.img 64M 8192 8
    mv -T "$work/images" "$images"
fi

make_initrd >"$work/initrd"
install_file "$work/initrd"
install_file "$images/default.img"
install_file "$images/default-small.img"
for name in rsync scp sh; do
    make_lent "$name"
    install_file "$work/lent-$name.tar"
done
