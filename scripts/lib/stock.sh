# shellcheck shell=bash
# Stock Kubernetes, the peer in the benchmarks: upstream's own main packages, from Coracle's pins and with its flags.

# build_stock PROGRAMS OUTPUT_FOLDER. What runs for each pod is the very same as in the bundle.
build_stock() {
  local package
  step "Linking stock Kubernetes, containerd and etcd"
  mkdir "$2/bin"
  # One at a time, since each linker takes gigabytes.
  for package in k8s.io/kubernetes/cmd/{kube-{apiserver,controller-manager,scheduler,proxy},kubelet,kubectl} \
    github.com/containerd/containerd/v2/cmd/{containerd,ctr}; do
    go_build "$2/bin/" "$package"
  done
  go_build "$2/bin/etcd" go.etcd.io/etcd/server/v3
  cp "$1"/bin/{containerd-shim-runc-v2,crictl,runc} "$2/bin"
  cp -r "$1/cni" "$2"
  write_pause_image "$1/pause" "$2/pause.tar"
}

# Prints the folder that holds the stock programs.
ensure_stock() {
  local upstream programs
  upstream=$(upstream_key)
  programs=$(cached programs "$upstream" build_programs)
  cached stock "$upstream-$(digest scripts/lib/{images,stock}.sh)" build_stock "$programs"
}
