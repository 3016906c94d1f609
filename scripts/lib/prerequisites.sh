# shellcheck shell=bash
# Installs what is missing, or says how to.

RUST_VERSION=1.95.0

have() { command -v "$1" >/dev/null; }

# need TEST DEBIAN_PACKAGES FEDORA_PACKAGES: notes the packages as missing unless the shell code TEST succeeds.
MISSING_DEBIAN=() MISSING_FEDORA=()
need() {
  local debian fedora
  if ! eval "$1" >/dev/null 2>&1; then
    read -ra debian <<<"$2"
    read -ra fedora <<<"$3"
    MISSING_DEBIAN+=("${debian[@]}") MISSING_FEDORA+=("${fedora[@]}")
  fi
}

install_needed() {
  [ ${#MISSING_DEBIAN[@]} -gt 0 ] || return 0
  if have apt-get; then
    step "Installing ${MISSING_DEBIAN[*]}"
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${MISSING_DEBIAN[@]}" >&2
  elif have dnf; then
    step "Installing ${MISSING_FEDORA[*]}"
    as_root dnf install -q -y "${MISSING_FEDORA[@]}" >&2
  else
    die "install your distribution's counterparts of these Debian packages, and run this again: ${MISSING_DEBIAN[*]}"
  fi
  MISSING_DEBIAN=() MISSING_FEDORA=()
}

# at_least VERSION MINIMUM
at_least() { [ "$(printf '%s\n' "$1" "$2" | sort -V | head -n 1)" = "$2" ]; }

has_static_library() { [ -f "$(gcc -print-file-name="$1")" ]; }

# Prints the path of a busybox that needs no libraries.
static_busybox() {
  local path
  for path in $(type -aP busybox.static busybox); do
    if ! ldd "$path" >/dev/null 2>&1; then
      echo "$path"
      return
    fi
  done
  return 1
}

ensure_rust() {
  local found
  found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
  if at_least "${found:-0}" $RUST_VERSION; then
    return
  fi
  have rustup || die "Rust $RUST_VERSION or later is needed. Install rustup as https://rustup.rs shows, and run this again."
  if ! rustup run $RUST_VERSION rustc --version >/dev/null 2>&1; then
    step "Installing Rust $RUST_VERSION, beside your default toolchain"
    rustup toolchain install $RUST_VERSION --profile minimal --no-self-update >&2
  fi
  export RUSTUP_TOOLCHAIN=$RUST_VERSION
}

# From 1.21 on, Go fetches the release that a module asks for.
ensure_go() {
  local found
  need "have go" golang-go golang
  install_needed
  found=$(cd / && GOTOOLCHAIN=local go env GOVERSION)
  at_least "${found#go}" 1.21 ||
    die "Go 1.21 or later is needed, and this is $found. Install it as https://go.dev/doc/install shows, and run this again."
}

ensure_bundle_tools() {
  [ "$(uname -s)" = Linux ] || die "Coracle builds and runs on Linux only."
  need "have gcc && has_static_library libc.a" "gcc libc6-dev" "gcc glibc-static"
  need "have pkg-config" pkg-config pkgconf-pkg-config
  need "has_static_library libseccomp.a" libseccomp-dev "libseccomp-devel libseccomp-static"
  need "have flock" util-linux util-linux
  need "have jq" jq jq
  install_needed
  ensure_go
}

# Checkouts share cargo's folder, and cargo goes by file times. It would take what another one built later for ours.
claim_cargo_cache() {
  local mark=$CARGO_TARGET_DIR/last-checkout
  [ "$(cat "$mark" 2>/dev/null)" != "$ROOT" ] || return 0
  find "$ROOT"/{cmd,pkg,tests} \( -name lib.rs -o -name main.rs \) -exec touch {} +
  mkdir -p "$CARGO_TARGET_DIR"
  echo "$ROOT" >"$mark"
}

ensure_build_tools() {
  need "have protoc && [ -f /usr/include/google/protobuf/descriptor.proto ]" \
    "protobuf-compiler libprotobuf-dev" "protobuf-compiler protobuf-devel"
  need static_busybox busybox-static busybox
  ensure_bundle_tools
  ensure_rust
  claim_cargo_cache
}

# What a node needs from its host.
ensure_node_tools() {
  need "have nft || have iptables" nftables nftables
  install_needed
}
