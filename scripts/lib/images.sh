# shellcheck shell=bash
# Makes container images without a registry or a container engine.

reproducible_tar() { tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }

# write_image NAME ROOT_FOLDER CONFIG_JSON OUTPUT: an archive of one layer, in the form that `docker save` writes.
write_image() {
  local work layer
  work=$(mktemp -d)
  reproducible_tar -C "$2" -cf "$work/layer.tar" .
  layer=$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)
  jq -n --arg arch "$(go env GOARCH)" --arg layer "sha256:$layer" --argjson config "$3" \
    '{os: "linux", architecture: $arch, config: $config, rootfs: {type: "layers", diff_ids: [$layer]}}' >"$work/config.json"
  jq -n --arg name "$1" '[{Config: "config.json", RepoTags: [$name], Layers: ["layer.tar"]}]' >"$work/manifest.json"
  reproducible_tar -C "$work" -cf "$4" config.json layer.tar manifest.json
  rm -rf "$work"
}

# write_pause_image PAUSE_PROGRAM OUTPUT. pkg/agent knows it by this name.
write_pause_image() {
  local root
  root=$(mktemp -d)
  chmod 755 "$root"
  install -m 755 "$1" "$root/pause"
  write_image localhost/coracle-pause:bundled "$root" '{"Entrypoint": ["/pause"], "User": "65535:65535"}' "$2"
  rm -rf "$root"
}

# write_example_image OUTPUT: this machine's busybox, for the examples and the tests. It is no part of the product.
write_example_image() {
  local root applet
  root=$(mktemp -d)
  install -d -m 755 "$root" "$root/bin" "$root/etc"
  install -d -m 1777 "$root/tmp"
  install -m 755 "$(static_busybox)" "$root/bin/busybox"
  for applet in $("$root/bin/busybox" --list); do
    [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"
  done
  write_image localhost/busybox:example "$root" '{"Cmd": ["sh"], "Env": ["PATH=/bin"]}' "$1"
  rm -rf "$root"
}
