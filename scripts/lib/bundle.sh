# shellcheck shell=bash
# Packs the upstream programs, the pause image and the notices.

# The best size that takes under a minute on two cores.
COMPRESSION=${CORACLE_COMPRESSION:-12}

# pack_bundle CORACLE PROGRAMS OUTPUT_FOLDER: writes `bundle` there.
pack_bundle() {
  local contents=$3/contents
  step "Packing the bundle"
  cp -al "$2" "$contents"
  write_pause_image "$contents/pause" "$contents/pause.tar"
  rm "$contents/pause"
  render_notices >"$contents/NOTICES"
  "$1" pack-bundle "$contents" "$3/bundle" "$COMPRESSION"
  rm -rf "$contents"
}

# ensure_bundle CORACLE: prints the path of the bundle, which is for GOARCH if that is set.
ensure_bundle() {
  local upstream programs packing
  upstream=$(upstream_key)
  programs=$(cached "programs${GOARCH:+-$GOARCH}" "$upstream" build_programs)
  packing=$(digest Cargo.lock pkg/bundle/src/{format,pack}.rs scripts/lib/{bundle,images,notices}.sh)
  echo "$(cached "bundles${GOARCH:+-$GOARCH}" "$upstream-$packing-$COMPRESSION" pack_bundle "$1" "$programs")/bundle"
}

# join_program CORACLE BUNDLE OUTPUT. It is written aside and renamed, since the old file may be running.
join_program() {
  mkdir -p "$(dirname "$3")"
  cat "$1" "$2" >"$3.part"
  chmod 755 "$3.part"
  mv "$3.part" "$3"
}
