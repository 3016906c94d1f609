# shellcheck shell=bash
# Builds for the other architecture, on Debian or Ubuntu.

# Rust's standard library comes from rustup. Failing that, it is built from its source.
ensure_rust_target() {
  local sysroot version source
  sysroot=$(rustc --print sysroot) version=$(rustc --version | cut -d' ' -f2)
  source=$sysroot/lib/rustlib/src
  if [ -d "$sysroot/lib/rustlib/$1" ] || { [ ! -d "$source" ] && timeout 300 rustup target add "$1"; }; then
    return
  fi
  if [ ! -d "$source" ]; then
    have micromamba || die "Rust lacks the target $1. Run: rustup target add $1"
    micromamba create --quiet --yes --prefix "$CACHE/rust-src" --override-channels --channel conda-forge --no-deps "rust-src=$version"
    cp -r "$CACHE/rust-src/lib/rustlib/src" "$source"
  fi
  export RUSTC_BOOTSTRAP=1
  CARGO_FLAGS+=(-Zbuild-std)
}

# enter_cross_build amd64|arm64: sets what Go, gcc and cargo need, CARGO_FLAGS, and `output` to cargo's folder.
enter_cross_build() {
  local cpu=aarch64 target
  [ "$1" = arm64 ] || cpu=x86_64
  target=$cpu-unknown-linux-gnu
  have apt-get || die "building for $1 takes Debian's cross compilers. Run this on Debian or Ubuntu, or on an $1 machine."
  dpkg --print-foreign-architectures | grep -qx "$1" || as_root dpkg --add-architecture "$1"
  need "have $cpu-linux-gnu-gcc" "gcc-${cpu/_/-}-linux-gnu libc6-dev-$1-cross" ""
  need "[ -f /usr/lib/$cpu-linux-gnu/libseccomp.a ]" "libseccomp-dev:$1" ""
  install_needed
  ensure_rust_target "$target"
  CARGO_FLAGS+=(--target "$target")
  # A folder of its own, since the variables that are set here would make cargo build the host's crates again.
  export CARGO_TARGET_DIR=$CARGO_TARGET_DIR-$1
  export GOARCH=$1 CROSS_CC=$cpu-linux-gnu-gcc PKG_CONFIG_LIBDIR=/usr/lib/$cpu-linux-gnu/pkgconfig
  export "CARGO_TARGET_${cpu^^}_UNKNOWN_LINUX_GNU_LINKER=$CROSS_CC"
  # shellcheck disable=SC2034 # The caller reads it.
  output=$CARGO_TARGET_DIR/$target/release
}
