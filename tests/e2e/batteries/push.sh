#!/usr/bin/env bash
# Pushes image.tar to the repository at the address $1, with the tag 1.
set -euo pipefail
repository=$1
send() { curl -sS --fail --cacert ca.crt --user "reader:$(<password)" "$@"; }

# Uploads a file, and prints its descriptor.
blob() {
  local digest location
  digest=sha256:$(sha256sum <"$1" | cut -d' ' -f1)
  location=$(send -X POST -o /dev/null -w '%header{location}' "$repository/blobs/uploads/")
  send -T "$1" "$location&digest=$digest"
  printf '{"mediaType": "application/vnd.oci.image.%s", "digest": "%s", "size": %s}' "$2" "$digest" "$(stat -c %s "$1")"
}

tar -xf image.tar
kind=application/vnd.oci.image.manifest.v1+json
config=$(blob config.json config.v1+json)
layer=$(blob layer.tar layer.v1.tar)
send -X PUT -H "Content-Type: $kind" "$repository/manifests/1" \
  -d "{\"schemaVersion\": 2, \"mediaType\": \"$kind\", \"config\": $config, \"layers\": [$layer]}"
