#!/usr/bin/env bash
# PID 1 of a test host. It furnishes the new namespaces, prints `ready PID`, and reaps until standard input closes.
set -euo pipefail
if [ $$ != 1 ]; then
  echo "this script is only for the first process of a test host" >&2
  exit 1
fi
cd "$(dirname "$0")"

# /proc is still the machine's, so this is the id by which the test knows us.
read -r outer_pid _ </proc/self/stat

# Paths stay relative and unresolved, since these mounts may cover the folder's own path. -n spares the machine's /run.
attach() { mount -n --no-canonicalize "$@"; }

attach -t proc proc /proc
echo "$HOST_NAME" >/proc/sys/kernel/hostname
ip link set lo up

# Of the kernel's settings, only the network's belong to the namespace.
attach --bind /proc/sys /proc/sys
attach --bind /proc/sys/net /proc/sys/net
attach -o remount,bind,ro /proc/sys
# The kubelet insists on these values, so it is shown files that have them.
mkdir sysctl
for setting in kernel/{panic=10,panic_on_oops=1,keys/root_max{keys=1000000,bytes=25000000}} \
  vm/{overcommit_memory=1,panic_on_oom=0}; do
  IFS='=' read -r path value <<<"$setting"
  echo "$value" >"sysctl/${path//\//.}"
  if [ -f "/proc/sys/$path" ]; then attach --bind "sysctl/${path//\//.}" "/proc/sys/$path"; fi
done

unified=$(stat -f -c %T /sys/fs/cgroup)
umount -n -l /sys
attach -t sysfs sysfs /sys
attach -o remount,bind,ro /sys
if [ "$unified" = cgroup2fs ]; then
  attach -t cgroup2 cgroup2 /sys/fs/cgroup
else
  attach -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    if [ -z "$controllers" ] || [[ ,$controllers, == *,"$WITHHELD",* ]]; then continue; fi
    hierarchy=${controllers#name=}
    mkdir "/sys/fs/cgroup/$hierarchy"
    attach -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/$hierarchy"
    for controller in ${hierarchy//,/ }; do
      [ -e "/sys/fs/cgroup/$controller" ] || ln -s "$hierarchy" "/sys/fs/cgroup/$controller"
    done
  done </proc/self/cgroup
fi

# Covering is not enough for the mounts of the machine's own containers: they would still be listed, and kept alive.
for point in $(findmnt -rn -o TARGET | grep -E '^/(run|var/lib)/' | sort -r); do
  point=$(printf %b "$point")
  [[ $PWD/ == "$point"/* ]] || umount -n -l "$point" 2>/dev/null || true
done

for path in etc usr; do
  mkdir -p "changes/$path" "work/$path"
  attach -t overlay -o "lowerdir=/$path,upperdir=changes/$path,workdir=work/$path" overlay "/$path"
done
for path in home opt root tmp var/lib var/log var/tmp; do
  mkdir -p "own/$path"
  chmod --reference="/$path" "own/$path"
  attach --bind "own/$path" "/$path"
done
attach -t tmpfs -o mode=755 tmpfs /run
attach -t tmpfs tmpfs /dev/shm
attach -o remount,bind,ro /

# The machine may run a node of its own.
rm -rf /etc/{cni,containerd,coracle,kubernetes,rancher} /etc/{hostname,hosts,machine-id,resolv.conf}
echo "$HOST_NAME" >/etc/hostname
printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
echo '# No name server.' >/etc/resolv.conf
echo 'tester:x:4242:4242::/home/tester:/bin/sh' >>/etc/passwd
echo 'tester:x:4242:' >>/etc/group
install -d -o 4242 -g 4242 /home/tester
install -D enter.sh /run/test-host/enter
mkdir /var/log/services

# Volumes need it. The mounts were made private first, so nothing propagates to the machine.
mount -n --make-rshared /
cd /
echo "ready $outer_pid"

# Bash reaps every child that ends while it reads, adopted ones included.
read -r _ || true
