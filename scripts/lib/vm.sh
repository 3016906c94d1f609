# shellcheck shell=bash
# The disk and kernel of the test VM. It runs this machine's own release, so that programs built here run there.

ensure_vm_tools() {
  [ "$(uname -m)" = x86_64 ] || die "the VM suite runs on x86-64 only."
  have apt-get || die "the VM suite makes its disk from this machine's apt sources. Run it on Debian or Ubuntu."
  need "have qemu-system-x86_64" qemu-system-x86 qemu-system-x86
  need "have qemu-img" qemu-utils qemu-img
  need "have mmdebstrap" mmdebstrap mmdebstrap
  need "have mke2fs" e2fsprogs e2fsprogs
  need "have ssh && have ssh-keygen" openssh-client openssh-clients
  install_needed
}

# The VM has no network card. Commands arrive by SSH over a serial port that only its own QEMU can reach.
render_command_unit() {
  cat <<'UNIT'
[Unit]
After=multi-user.target
StartLimitIntervalSec=0

[Service]
RuntimeDirectory=sshd
StandardInput=file:/dev/virtio-ports/commands
StandardOutput=file:/dev/virtio-ports/commands
StandardError=journal
ExecStart=/usr/sbin/sshd -i -e -o UsePAM=no -o LoginGraceTime=0
Restart=always
RestartSec=1
UNIT
}

# build_vm OUTPUT_FOLDER: writes disk, kernel, initrd and the SSH key.
build_vm() {
  local root=$1/root kernel=linux-image-cloud-amd64 mirror
  [ "$(os_release ID)" = debian ] || kernel=linux-image-virtual
  mirror=$(ensure_apt_mirror)

  step "Making the VM's disk"
  ssh-keygen -q -t ed25519 -N '' -C '' -f "$1/key"
  render_command_unit >"$1/commands.service"
  # shellcheck disable=SC2016 # mmdebstrap gives each hook the new root as $1.
  as_root unshare --mount mmdebstrap --quiet --variant=apt \
    --include="$kernel,initramfs-tools,systemd-sysv,udev,dbus,kmod,openssh-server,nftables,iptables,iproute2,procps,curl,busybox" \
    --customize-hook='mkdir -p "$1/root/.ssh" && echo vm >"$1/etc/hostname" && : >"$1/etc/resolv.conf"' \
    --customize-hook='echo "127.0.0.1 localhost" >"$1/etc/hosts"' \
    --customize-hook="upload '$1/key.pub' /root/.ssh/authorized_keys" \
    --customize-hook="upload '$1/commands.service' /etc/systemd/system/commands.service" \
    --customize-hook='chroot "$1" systemctl --quiet add-wants graphical.target commands.service' \
    --customize-hook='chroot "$1" systemctl --quiet mask ssh.service ssh.socket apt-daily.timer apt-daily-upgrade.timer' \
    "$(os_release VERSION_CODENAME)" "$root" "$mirror"
  as_root cat "$root"/boot/vmlinuz-* >"$1/kernel"
  as_root cat "$root"/boot/initrd.img-* >"$1/initrd"
  truncate -s 16G "$1/raw"
  as_root mke2fs -q -t ext4 -d "$root" "$1/raw"
  qemu-img convert -f raw -O qcow2 "$1/raw" "$1/disk"
  as_root rm -rf --one-file-system "$root" "$1"/{commands.service,key.pub,raw}
}

# Prints the folder that holds the VM's files.
ensure_vm() { cached vm "$(os_release VERSION_CODENAME)-$(digest scripts/lib/vm.sh)" build_vm; }

# kvm_works VM_FOLDER. Inside another VM, /dev/kvm may open and yet run no guest. A kernel that is given no disk
# shows that it runs by getting as far as missing it.
kvm_works() {
  local console
  console=$(as_root timeout 20 qemu-system-x86_64 -accel kvm -cpu max -m 256 -nodefaults -display none -nic none \
    -no-reboot -serial stdio -kernel "$1/kernel" -append 'console=ttyS0 panic=-1 quiet' </dev/null 2>&1) || true
  [[ $console == *"Unable to mount root"* ]]
}
