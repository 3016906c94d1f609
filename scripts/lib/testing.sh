# shellcheck shell=bash
# What the tests in tests/ need from the machine.

# Debian keeps PostgreSQL's server programs off the PATH.
postgres_folder() {
  local initdb
  for initdb in /usr/lib/postgresql/*/bin/initdb /usr/bin/initdb; do
    if [ -x "$initdb" ]; then
      dirname "$initdb"
      return
    fi
  done
  return 1
}

os_release() { sed -n "s/^$1=//p" /etc/os-release | tr -d '"'; }

apt_mirror() {
  # shellcheck disable=SC2016 # apt expands the field.
  apt-get indextargets --format '$(REPO_URI)' "Release: $(os_release VERSION_CODENAME)" 'Component: main' \
    "Origin: $(os_release ID | sed 's/./\u&/')" | sed -n 1p
}

# Prints the address from which this machine gets its release's main packages.
ensure_apt_mirror() {
  [ -n "$(apt_mirror)" ] || as_root apt-get update -qq >&2
  apt_mirror | grep . || die "apt has no source for this release's main packages. Add one, and run this again."
}

ensure_test_tools() {
  need postgres_folder postgresql postgresql-server
  need "have mariadbd && have mariadb-install-db && have my_print_defaults" \
    "mariadb-server-core mariadb-client-core" mariadb-server
  need "have unshare && have nsenter && have setpriv" util-linux util-linux
  need "have mount" mount util-linux
  need "have ip && have ss" iproute2 iproute
  need "have ps && have pgrep" procps procps-ng
  need "have nft" nftables nftables
  need "have iptables && have iptables-save" iptables iptables-nft
  need "have curl" curl curl
  need "have faketime" faketime libfaketime
  need "have openssl" openssl openssl
  need "have dnsmasq" dnsmasq-base dnsmasq
  need "have busybox" busybox-static busybox
  install_needed
}

# build_harness_program --example|--test NAME: builds one program of tests/ and prints its path, so that only
# running it takes root.
build_harness_program() {
  cargo build --locked -p coracle-tests "$1" "$2" --message-format json-render-diagnostics |
    jq -r --arg name "$2" 'select(.executable and .target.name == $name) | .executable'
}

# Builds the product, unless CORACLE_TEST_BINARY names one, and sets that variable to its full path.
ensure_product() {
  if [ -z "${CORACLE_TEST_BINARY:-}" ]; then
    "$ROOT/scripts/build"
    CORACLE_TEST_BINARY=$ROOT/dist/coracle
  fi
  CORACLE_TEST_BINARY=$(realpath -e "$CORACLE_TEST_BINARY")
}

# Tells the programs in tests/datastore where Coracle, etcd and PostgreSQL are.
export_datastore_programs() {
  CORACLE_TEST_ETCD=$(cached programs "$(upstream_key)" build_programs)/bin/etcd
  CORACLE_TEST_POSTGRES=$(postgres_folder)
  export CORACLE_TEST_BINARY CORACLE_TEST_ETCD CORACLE_TEST_POSTGRES
}

build_etcdctl() { go_build "$1/etcdctl" ./etcdctl; }

export_etcdctl() {
  CORACLE_TEST_ETCDCTL=$(cached etcdctl "$(digest cmd/kube/go.{mod,sum} cmd/kube/etcdctl/*.go)" build_etcdctl)/etcdctl
  export CORACLE_TEST_ETCDCTL
}

# build_system OUTPUT_FOLDER: a root of this machine's release with both init systems, for the installer's tests.
build_system() {
  local mirror
  mirror=$(ensure_apt_mirror)
  step "Making a system with systemd and OpenRC"
  as_root unshare --mount mmdebstrap --quiet --variant=essential --include=systemd,openrc,curl,procps,mawk \
    "$(os_release VERSION_CODENAME)" - "$mirror" >"$1/system.tar"
}

export_system() {
  have apt-get || die "the installer's tests make a system from this machine's apt sources. Run them on Debian or Ubuntu."
  need "have mmdebstrap" mmdebstrap ""
  need "have systemd-nspawn" systemd-container ""
  install_needed
  CORACLE_TEST_SYSTEM=$(cached system "$(os_release VERSION_CODENAME)-$(declare -f build_system | cksum | cut -d' ' -f1)" build_system)/system.tar
  export CORACLE_TEST_SYSTEM
}

SEAWEEDFS=4.18

# copy_from_conda PACKAGE PROGRAM OUTPUT_FOLDER
copy_from_conda() {
  have micromamba || die "$2 comes from conda-forge. Install micromamba, and run this again."
  micromamba create --quiet --yes --prefix "$3/env" --override-channels --channel conda-forge "$1"
  cp "$3/env/bin/$2" "$3"
  rm -rf "$3/env"
}

# copy_from_apt PACKAGE PATH OUTPUT_FOLDER. Installing the package would start its server on this machine.
copy_from_apt() {
  ensure_apt_mirror >/dev/null
  (cd "$3" && apt-get -qq download "$1" && dpkg --fsys-tarfile ./*.deb | tar -x --transform 's|.*/||' ".$2" && rm ./*.deb)
}

export_registry() {
  need "have htpasswd" apache2-utils httpd-tools
  install_needed
  CORACLE_TEST_REGISTRY=$(cached registry "$(os_release VERSION_CODENAME)" copy_from_apt docker-registry /usr/bin/docker-registry)/docker-registry
  export CORACLE_TEST_REGISTRY
}

# As an archive for a test host to unpack, since installing the package would open a port on this machine.
pack_sshd() {
  ensure_apt_mirror >/dev/null
  (cd "$1" && apt-get -qq download openssh-server && dpkg --fsys-tarfile ./*.deb >sshd.tar && rm ./*.deb)
}

export_sshd() {
  need "have ssh && have ssh-keygen && have ssh-agent" openssh-client openssh-clients
  need "have sudo" sudo sudo
  need "ldconfig -p | grep libwrap.so >/dev/null" libwrap0 ""
  install_needed
  CORACLE_TEST_SSHD=$(cached sshd "$(os_release VERSION_CODENAME)" pack_sshd)/sshd.tar
  export CORACLE_TEST_SSHD
}

TRAEFIK=3.7.1
COREDNS=1.8.4

copy_peers() {
  copy_from_conda "traefik=$TRAEFIK" traefik "$1"
  copy_from_conda "coredns=$COREDNS" coredns "$1"
  copy_from_apt nginx /usr/sbin/nginx "$1"
}

# Prints the folder of the programs that `scripts/bench addons` runs beside Coracle.
ensure_peers() {
  need "have wrk" wrk ""
  need "have dnsperf" dnsperf ""
  install_needed >&2
  cached peers "$TRAEFIK-$COREDNS" copy_peers
}

# Neither Debian nor Fedora has an S3 server.
export_s3_server() {
  CORACLE_TEST_WEED=$(command -v weed) || CORACLE_TEST_WEED=$(cached seaweedfs "$SEAWEEDFS" copy_from_conda "seaweedfs=$SEAWEEDFS" weed)/weed
  export CORACLE_TEST_WEED
}

# Arguments go to the test programs.
run_end_to_end() {
  export_etcdctl
  export_s3_server
  export_registry
  export_sshd
  export_system
  local runner=()
  if [ "$(id -u)" != 0 ]; then
    have sudo || die "the end-to-end tests need root, and sudo is not installed. Run this as root."
    runner=(--config "target.'cfg(all())'.runner = 'sudo --preserve-env=CORACLE_TEST_BINARY,CORACLE_TEST_DIR,CORACLE_TEST_PATIENCE,CORACLE_TEST_ETCDCTL,CORACLE_TEST_WEED,CORACLE_TEST_REGISTRY,CORACLE_TEST_SSHD,CORACLE_TEST_SYSTEM'")
  fi
  cargo test --locked -p coracle-tests --no-fail-fast "${runner[@]}" -- "$@"
}
