# shellcheck shell=sh
# Gives the guest E2B's default user. It edits the files itself, since many images have no useradd.
set -eu
touch /etc/passwd /etc/group
if ! grep -q '^user:' /etc/passwd; then
    for file in /etc/passwd /etc/group /etc/shadow; do
        # A last line without its end would take the new one in.
        [ ! -f $file ] || [ -z "$(tail -c 1 $file)" ] || echo >>$file
    done
    id=1000
    while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    grep -q '^user:' /etc/group || echo "user:x:$id:" >>/etc/group
    group=$(grep '^user:' /etc/group | cut -d: -f3)
    shell=/bin/bash
    [ -x $shell ] || shell=/bin/sh
    echo "user:x:$id:$group::/home/user:$shell" >>/etc/passwd
    # sudo refuses an account that has no line here.
    [ ! -f /etc/shadow ] || echo 'user:*:::::::' >>/etc/shadow
    mkdir -p /home/user
    [ ! -d /etc/skel ] || cp -R /etc/skel/. /home/user
    chown -R "$id:$group" /home/user
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/ramet-user
    chmod 440 /etc/sudoers.d/ramet-user
fi
