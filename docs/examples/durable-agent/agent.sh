#!/bin/sh
# An agent of twenty steps, with no code for recovery. Its place and its running total are only in
# this shell's memory, and its notes are only on the disk.
set -eu

total=0
for step in $(seq 20); do
    sleep 1
    total=$((total + step * step))
    echo "$step" >>/root/notes
    ramet-guest progress --percent $((step * 5)) "step $step"
done
ramet-guest progress "finished with a total of $total, and the notes $(xargs </root/notes)"
