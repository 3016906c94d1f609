# shellcheck shell=bash
# Paths and messages that every script shares.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# Build output lives outside the checkout, so that a second checkout reuses it.
CACHE=${CORACLE_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/coracle}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$CACHE/cargo}

# Installers put these on the PATH of login shells only.
PATH=$PATH:$HOME/.cargo/bin:/usr/local/go/bin:/usr/sbin:/sbin

step() { printf '==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "this needs root, and sudo is not installed. Run as root: $*"
  fi
}

# Prints a short digest of the named files' names and contents, to key a cache.
digest() { (cd "$ROOT" && sha256sum "$@" | sha256sum | cut -c1-16); }

# cached NAME KEY COMMAND...: prints the path of $CACHE/NAME/KEY. If that folder is missing, COMMAND is first given an
# empty one to fill. An interrupted COMMAND leaves nothing behind. The three entries used last are kept.
cached() {
  local shelf=$CACHE/$1 entry=$CACHE/$1/$2
  shift 2
  mkdir -p "$shelf"
  (
    flock 9
    if [ ! -d "$entry" ]; then
      rm -rf "$shelf/.partial"
      mkdir "$shelf/.partial"
      "$@" "$shelf/.partial" >&2
      mv "$shelf/.partial" "$entry"
    fi
    touch "$entry"
    find "$shelf" -mindepth 1 -maxdepth 1 -type d -printf '%T@ %p\n' | sort -rn | tail -n +4 | cut -d' ' -f2- |
      xargs -r -d '\n' rm -rf
  ) 9>"$shelf/.lock"
  echo "$entry"
}

# A failure inside $(...) must stop the script too.
shopt -s inherit_errexit
