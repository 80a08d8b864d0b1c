#!/bin/bash
# Usage: timed.sh SUITE COMMAND...
#
# Runs COMMAND, and adds a line to the file that RAMET_TIMES names: SUITE, the seconds and the exit status.
set -uo pipefail

"${@:2}"
status=$?
echo "$1 $SECONDS $status" >>"$RAMET_TIMES"
exit $status
