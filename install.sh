#!/bin/sh
# Installs Coracle as a service, and starts it. docs/installing.md has the options.
#
#   curl -sfL "$INSTALL_CORACLE_URL/install.sh" | sh -s - [server|agent] [FLAG...]
#
# This gets a binary, and `coracle install` does the rest. All of it is one block, of which a shell runs nothing until it
# has read the end.
{
  set -eu
  # scripts/package fills this in, if it is told where the release will be hosted.
  DEFAULT_URL=''
  PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin

  say() { printf '%s\n' "$*" >&2; }
  have() { command -v "$1" >/dev/null 2>&1; }

  die() {
    say "error: $*"
    exit 1
  }

  option() { eval "printf %s \"\${INSTALL_CORACLE_$1:-\${INSTALL_K3S_$1:-}}\""; }

  as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

  # sudo logs the variables and arguments that it passes on, and they may hold the token. So they go in a private file.
  hand_over() {
    awk 'function quoted(text) { gsub(/\047/, "\047\"\047\"\047", text); return "\047" text "\047" }
      BEGIN {
        for (name in ENVIRON)
          if (name ~ /^((INSTALL_)?(CORACLE|K3S)|CONTAINERD)_[A-Z0-9_]*$|^[A-Za-z]*_(PROXY|proxy)$/)
            print "export " name "=" quoted(ENVIRON[name])
        printf "exec"
        for (n = 1; n < ARGC; n++) printf " %s", quoted(ARGV[n])
      }' "$@" >"$work/run"
    sudo sh "$work/run"
  }

  # fetch URL FILE
  fetch() {
    case $1 in
    file://*) cp "${1#file://}" "$2" ;;
    /*) cp "$1" "$2" ;;
    http://* | https://*)
      if have curl; then
        # The address may hold a password, so it goes through standard input.
        printf 'url = "%s"\n' "$(printf %s "$1" | sed 's/["\\]/\\&/g')" |
          curl -fsSL --proto-redir "=https,${1%%:*}" --connect-timeout 30 --speed-limit 1 --speed-time 60 --retry 2 -K - -o "$2"
      else
        have wget || die "there is neither curl nor wget; install one"
        wget -q -O "$2" "$1"
      fi
      ;;
    *) die "INSTALL_CORACLE_URL is not a folder's address; start it with https://, http:// or file://" ;;
    esac
  }

  download() {
    case $(uname -m) in
    x86_64 | amd64) arch=amd64 ;;
    aarch64 | arm64) arch=arm64 ;;
    *) die "there is no release for $(uname -m); use a 64-bit system on x86 or Arm" ;;
    esac
    folder=$(option VERSION)
    [ -n "$folder" ] || [ "$(option CHANNEL)" = stable ] || folder=$(option CHANNEL)
    folder=${1%/}${folder:+/$folder}
    say "Fetching coracle-$arch"
    for file in "sha256sum-$arch.txt" "coracle-$arch"; do
      fetch "$folder/$file" "$work/$file" || die "cannot fetch $file; check INSTALL_CORACLE_URL, the version and the network"
    done
    binary=$work/coracle-$arch
    expected=$(awk -v name="coracle-$arch" '$2 == name || $2 == "*" name { print $1 }' "$work/sha256sum-$arch.txt")
    found=$(sha256sum <"$binary") || die "cannot run sha256sum; install coreutils"
    [ "${found%% *}" = "$expected" ] ||
      die "the checksum of coracle-$arch does not match, so nothing was installed; run this again, or check the release"
  }

  build() {
    checkout=$1 revision=$(option COMMIT)
    [ -n "$revision" ] || revision=$(option VERSION)
    if [ ! -f "$checkout/scripts/build" ] || [ -n "$revision" ]; then
      have git || die "building from a git URL needs git; install it"
      checkout=$work/source
      git clone --quiet -- "$1" "$checkout" || die "cannot clone the source; check INSTALL_CORACLE_SOURCE"
      [ -z "$revision" ] || git -C "$checkout" checkout --quiet "$revision" -- || die "the source has no $revision; check that"
    fi
    say "Building Coracle. The first build compiles Kubernetes, and can take half an hour."
    "$checkout/scripts/build" || die "the build failed; mend what the lines above name, and run this again"
    binary=$checkout/dist/coracle
  }

  find_installed() {
    folder=$(option BIN_DIR)
    for binary in "${folder:-/usr/local/bin}/coracle" "${folder:-/opt/bin}/coracle"; do
      [ ! -x "$binary" ] || return 0
    done
    [ -z "$folder" ] && binary=$(command -v coracle) && return 0
    die "there is no coracle in ${folder:-/usr/local/bin}; put it there, or let it be downloaded"
  }

  # Sets `binary`. Unless told otherwise, a script that is run as a file takes the release or checkout beside it.
  obtain() {
    case $(option SKIP_DOWNLOAD),$(option BIN_DIR_READ_ONLY) in
    true,* | binary,* | *,true)
      find_installed
      return
      ;;
    esac
    [ -z "$(option CHANNEL_URL)$(option PR)" ] ||
      die "Coracle has no channel server and no builds of pull requests; set INSTALL_CORACLE_URL or INSTALL_CORACLE_SOURCE"
    url=$(option URL) source=$(option SOURCE) here=
    [ -n "$url" ] || url=$(option ARTIFACT_URL)
    [ -z "$url" ] || [ -z "$source" ] || die "both INSTALL_CORACLE_URL and INSTALL_CORACLE_SOURCE are set; unset one"
    case $0 in *install.sh) here=$(cd "$(dirname "$0")" && pwd) ;; esac
    if [ -z "$url$source" ]; then
      url=$DEFAULT_URL
      if [ -n "$here" ] && [ -f "$here/scripts/build" ]; then source=$here; fi
      if [ -n "$here" ] && ls "$here"/sha256sum-*.txt >/dev/null 2>&1; then url=file://$here; fi
    fi
    if [ -n "$source" ]; then
      build "$source"
    else
      [ -n "$url" ] || die "there is nothing to install from; set INSTALL_CORACLE_URL to a release's folder, or INSTALL_CORACLE_SOURCE to a checkout or a git URL"
      download "$url"
    fi
    # /tmp often lets no program run.
    stage=$(as_root mktemp -d /var/lib/.coracle-install.XXXXXX)
    as_root cp "$binary" "$stage/coracle"
    as_root chmod 755 "$stage/coracle"
    binary=$stage/coracle
  }

  clean_up() {
    rm -rf "$work"
    [ -z "$stage" ] || as_root rm -rf "$stage"
  }

  [ "$(uname -s)" = Linux ] || die "Coracle runs on Linux only; use a VM"
  [ "$(id -u)" = 0 ] || have sudo || die "installing needs root, and there is no sudo; run this as root"
  work=$(mktemp -d "${TMPDIR:-/var/tmp}/coracle.XXXXXX") stage=
  trap clean_up EXIT
  trap 'exit 1' HUP INT TERM
  obtain
  if [ "$(id -u)" = 0 ]; then "$binary" install "$@"; else hand_over "$binary" install "$@"; fi
} </dev/null
