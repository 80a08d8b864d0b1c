# shellcheck shell=sh
# Makes or changes a user. An empty argument is one that the spec leaves open.
name=$1 uid=$2 gecos=$3 groups=$4 home=$5 shell=$6 system=$7
command -v useradd >/dev/null || { echo "this image has no useradd; use the image debian" >&2; exit 1; }
for group in $(echo "$groups" | tr , ' '); do
    getent group "$group" >/dev/null || groupadd "$group"
done
set -- ${uid:+-u "$uid"} ${gecos:+-c "$gecos"} ${groups:+-G "$groups"}
if getent passwd "$name" >/dev/null; then
    set -- "$@" ${groups:+-a} ${home:+-m -d "$home"} ${shell:+-s "$shell"}
    [ $# = 0 ] || usermod "$@" "$name"
    exit
fi
if getent group "$name" >/dev/null; then set -- "$@" -g "$name"; else set -- "$@" -U; fi
if [ -n "$system" ]; then
    useradd "$@" -K HOME_MODE=0700 -r ${home:+-m} -d "${home:-/}" -s "${shell:-/usr/sbin/nologin}" "$name"
else
    useradd "$@" -K HOME_MODE=0700 -m -d "${home:-/home/$name}" -s "${shell:-/bin/bash}" "$name"
fi
