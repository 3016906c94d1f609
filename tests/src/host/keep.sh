#!/usr/bin/env bash
# keep.sh NAME [CONTROLLER_TO_WITHHOLD]: makes a test host's cgroups, runs the host, and removes all of it afterwards.
#
# The host ends when standard input closes, which the kernel sees to however the test ends.
set -euo pipefail
folder=$(dirname "$0") name=$1 withheld=${2:-}
id=$(basename "$folder")
root=/sys/fs/cgroup

# systemd owns the v2 tree, and lends out a part of it only on request.
if [ -f $root/cgroup.controllers ] && [ -d /run/systemd/system ] && ! grep -q "$id" /proc/self/cgroup; then
  exec systemd-run --quiet --collect --scope --unit "$id" --property Delegate=yes bash "$0" "$@"
fi

made=() joined=()
remove_all() {
  local cgroup
  for cgroup in "${made[@]}"; do
    # A cgroup stays busy for a moment after its last process has gone.
    for _ in {1..100}; do
      if find "$cgroup" -depth -type d -delete 2>/dev/null; then continue 2; fi
      sleep 0.1
    done
    echo "cannot remove the cgroup $cgroup"
  done
  rm -rf --one-file-system "$folder"
}
trap remove_all EXIT
trap '' HUP INT TERM PIPE

make_cgroup() {
  mkdir "$1"
  made+=("$1")
}

# Under our own cgroups, so that whatever limits the tests also limits their hosts.
make_v1_cgroups() {
  local controllers path parent
  while IFS=: read -r _ controllers path; do
    parent=$root/${controllers#name=}
    if [ -z "$controllers" ] || [ ! -d "$parent" ]; then continue; fi
    # A container may be shown only its own part of the tree.
    if [ -d "$parent$path" ]; then parent+=$path; fi
    make_cgroup "$parent/$id"
    if [ -f "$parent/cpuset.cpus" ]; then
      cat "$parent/cpuset.cpus" >"$parent/$id/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$id/cpuset.mems"
    fi
    joined+=("$parent/$id")
  done </proc/self/cgroup
}

# hand_down CGROUP [EXCEPT]
hand_down() {
  local controllers controller
  read -ra controllers <"$1/cgroup.controllers"
  for controller in "${controllers[@]}"; do
    if [ "$controller" != "${2:-}" ]; then echo "+$controller" >"$1/cgroup.subtree_control"; fi
  done
}

# A v2 cgroup that holds processes cannot hand controllers down, so our own cannot be the parent.
make_v2_cgroup() {
  local parent=$root/$id
  if grep -q "$id" /proc/self/cgroup; then
    parent=$root$(sed -n 's/^0:://p' /proc/self/cgroup)
    mkdir "$parent/keeper"
    echo $$ >"$parent/keeper/cgroup.procs"
    make_cgroup "$parent/host"
  else
    hand_down $root
    make_cgroup "$parent"
    mkdir "$parent/host"
  fi
  hand_down "$parent" "$withheld"
  joined+=("$parent/host")
}

if [ -f $root/cgroup.controllers ]; then make_v2_cgroup; else make_v1_cgroups; fi

# Only PID 1 joins the cgroups: a process that the host cannot see, it could not move either.
# shellcheck disable=SC2016 # The inner shell expands these.
unshare --net --mount --propagation private --uts --ipc --pid --fork --kill-child \
  env HOST_NAME="$name" WITHHELD="$withheld" bash -ec \
  'for cgroup; do echo 0 >"$cgroup/cgroup.procs"; done; exec unshare --cgroup bash "$0"' "$folder/init.sh" "${joined[@]}"
