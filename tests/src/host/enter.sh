#!/usr/bin/env bash
# Takes a command that is in a test host's other namespaces into its cgroups too.
#
# This file exists only inside a test host, so a command that was sent to the wrong process cannot start.
set -euo pipefail

# PID 1's cgroup, as the host sees it. On v2 a node moves it out of the root.
while IFS=: read -r _ controllers path; do
  members=/sys/fs/cgroup/${controllers#name=}$path/cgroup.procs
  if [ -f "$members" ]; then echo 0 >"$members"; fi
done <<<"$(nsenter --target 1 --cgroup cat /proc/1/cgroup)"

cd "$HOME"
# A shell that starts the tests in the background makes them ignore SIGINT, and that is inherited.
exec nsenter --target 1 --cgroup env --default-signal=INT,QUIT "$@"
