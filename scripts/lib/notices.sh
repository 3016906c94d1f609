# shellcheck shell=bash
# Gathers the licences and notices of everything that is linked into dist/coracle.

# Each of these prints a line per component: its name and version, a tab, and its source folder.

go_components() {
  local format='{{with .Module}}{{if not .Main}}{{.Path}} {{(or .Replace .).Version}}{{"\t"}}{{.Dir}}{{end}}{{end}}'
  go -C "$KUBE_MODULE" list "${GO_FLAGS[@]}" -deps -f "$format" . tool
  go -C "$KUBE_MODULE/helm" list "${GO_FLAGS[@]}" -deps -f "$format" tool
  CGO_ENABLED=1 go -C "$KUBE_MODULE/runc" list "${RUNC_FLAGS[@]}" -deps -f "$format" tool
  printf 'Go %s\t%s\n' "$(go -C "$KUBE_MODULE" env GOVERSION)" "$(go -C "$KUBE_MODULE" env GOROOT)"
}

rust_components() {
  local linked
  # A binary from `cargo install` was built by its own user.
  [ -f "$ROOT/Cargo.lock" ] || return 0
  linked=$(cargo tree --locked -p coracle -e normal --prefix none -f '{p}' | cut -d' ' -f1,2)
  cargo metadata --locked --format-version 1 --filter-platform "$(rustc -vV | sed -n 's/^host: //p')" |
    jq -r --arg linked "$linked" '.packages[] | select(.source and ("\(.name) v\(.version)" | IN($linked | split("\n")[])))
      | "\(.name) v\(.version) (\(.license))\t\(.manifest_path | rtrimstr("/Cargo.toml"))"'
}

# runc, pause and a release's own binary are linked statically against these, which are under the LGPL.
system_components() {
  local package folder
  for package in libc6:glibc libseccomp2:libseccomp; do
    folder=/usr/share/doc/${package%:*}
    [ -d "$folder" ] || folder=/usr/share/licenses/${package#*:}
    printf '%s\t%s\n' "${package#*:} (LGPL-2.1; the build machine's distribution has its source)" "$folder"
  done
  printf 'The GNU LGPL\t%s\n' /usr/share/common-licenses
}

licence_files() {
  [ -d "$1" ] || return 0
  find -L "$1" -maxdepth 2 -type f -not -name '*.go' -not -name '*.rs' \
    \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'copyright*' -o -iname 'notice*' -o -name 'LGPL-2.1' \) | sort
}

# Prints one text with every component's files. A file that several share is printed once, and then referred to.
render_notices() {
  local components name folder file sum
  local -A printed_under
  components=$(go_components && rust_components && system_components)
  printf 'Coracle is under the Apache License 2.0. It contains the components below, each under its own terms.\n\n'
  cat "$ROOT/LICENSE"
  while IFS=$'\t' read -r name folder; do
    printf '\n======== %s\n' "$name"
    while IFS= read -r file; do
      sum=$(sha256sum <"$file")
      if [ -n "${printed_under[$sum]:-}" ]; then
        printf -- '---- %s: the same text as under %s\n' "${file#"$folder"/}" "${printed_under[$sum]}"
      else
        printed_under[$sum]=$name
        printf -- '---- %s\n' "${file#"$folder"/}"
        cat "$file"
      fi
    done < <(licence_files "$folder")
  done < <(grep . <<<"$components" | sort -u)
}
