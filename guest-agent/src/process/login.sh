# shellcheck shell=sh disable=SC1090
# What a command's shell does first: it reads the profiles that RAMET_PROFILES lists, one a line.
#
# Many a profile replaces PATH with the standard directories. So the command keeps its own PATH, and
# gains only the other directories that the profiles put before or after those.
ramet_path=$PATH ramet_directory=$PWD ramet_rest=$RAMET_PROFILES
unset RAMET_LOGIN RAMET_PROFILES
while [ -n "$ramet_rest" ]; do
    ramet_item=${ramet_rest%%'
'*}
    ramet_rest=${ramet_rest#"$ramet_item"?}
    command . "$ramet_item" </dev/null >/dev/null 2>&1 || :
done
ramet_rest=$PATH: ramet_before='' ramet_after='' ramet_passed=''
while [ -n "$ramet_rest" ]; do
    ramet_item=${ramet_rest%%:*} ramet_rest=${ramet_rest#*:}
    case :$ramet_path:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/games:/usr/games:: in
    *:"$ramet_item":*) ramet_passed=yes ;;
    *) if [ -n "$ramet_passed" ]; then ramet_after=$ramet_after:$ramet_item; else ramet_before=$ramet_before$ramet_item:; fi ;;
    esac
done
export PATH="$ramet_before$ramet_path$ramet_after"
[ "$PWD" = "$ramet_directory" ] || cd "$ramet_directory" || exit
unset ramet_path ramet_directory ramet_rest ramet_item ramet_before ramet_after ramet_passed
