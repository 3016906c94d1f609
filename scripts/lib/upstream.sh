# shellcheck shell=bash
# Builds upstream programs from the pins in cmd/kube.

# An older Go fetches the release that go.mod names, as a module.
export GOTOOLCHAIN=auto CGO_ENABLED=0

# Upstream's own release tags. Every build and go vet use the same ones, so that they share Go's cache.
GO_FLAGS=(-trimpath -buildvcs=false -tags "selinux,notest,grpcnotrace,urfave_cli_no_docs,osusergo,netgo,static_build")

KUBE_MODULE=$ROOT/cmd/kube
HELM=helm.sh/helm/v4
CNI_PLUGINS=github.com/containernetworking/plugins

pin() { go -C "$KUBE_MODULE" list -m -f "{{$1}}" "$2"; }

# Linker flags that strip a program and stamp in the versions that go.mod pins.
stamps() {
  local version major minor released package
  version=$(pin .Version k8s.io/kubernetes)
  released=$(pin '.Time.UTC.Format "2006-01-02T15:04:05Z"' k8s.io/kubernetes)
  IFS=. read -r major minor _ <<<"${version#v}"
  printf -- '-s -w'
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    # A module archive does not carry its commit.
    printf ' -X %s' "$package".{"gitVersion=$version","gitMajor=$major","gitMinor=$minor","buildDate=$released"} \
      "$package".{gitCommit=,gitTreeState=archive}
  done
  printf ' -X %s' \
    "github.com/containerd/containerd/v2/version.Version=$(pin .Version github.com/containerd/containerd/v2)" \
    "sigs.k8s.io/cri-tools/pkg/version.Version=$(pin .Version sigs.k8s.io/cri-tools)" \
    "$CNI_PLUGINS/pkg/utils/buildversion.BuildVersion=$(pin .Version $CNI_PLUGINS)"
}

# Go prints each package as it compiles it. Thin that out to a sign of life.
count_packages() {
  local line count=0
  while IFS= read -r line; do
    if [[ $line == *[[:space:]]* ]]; then
      echo "$line"
    elif ((++count % 250 == 0)); then
      echo "    $count packages compiled"
    fi
  done
}

# go_build OUTPUT [FLAG...] PACKAGE...
go_build() {
  local output=$1 ldflags
  shift
  ldflags=$(stamps)
  go -C "$KUBE_MODULE" build -v "${GO_FLAGS[@]}" -ldflags "$ldflags" -o "$output" "$@" 2>&1 | count_packages
}

RUNC_FLAGS=(-trimpath -buildvcs=false -tags "seccomp,urfave_cli_no_docs,netgo,osusergo")

# Fills the folder $1 with what the bundle holds, apart from the notices.
build_programs() {
  local bin=$1/bin name
  mkdir -p "$bin" "$1/cni"

  step "Downloading the Go modules"
  go -C "$KUBE_MODULE" list "${GO_FLAGS[@]}" -deps . tool >/dev/null 2> >(grep -v '^go: downloading' >&2)

  step "Building Kubernetes, containerd and etcd (about 3,500 packages)"
  go_build "$bin/kube" .
  for name in containerd ctr etcd etcd-restore kube-{apiserver,controller-manager,proxy,scheduler} kubectl kubelet; do
    ln -s kube "$bin/$name"
  done

  step "Building crictl, the shim and the CNI plugins"
  go_build "$bin/" sigs.k8s.io/cri-tools/cmd/crictl
  go_build "$bin/" -tags "${GO_FLAGS[-1]},no_grpc" github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2
  go_build "$1/cni/" $CNI_PLUGINS/plugins/{ipam/host-local,main/bridge,main/loopback,meta/portmap}

  step "Building Helm"
  go -C "$KUBE_MODULE/helm" list "${GO_FLAGS[@]}" -deps tool >/dev/null 2> >(grep -v '^go: downloading' >&2)
  name=$(KUBE_MODULE=$KUBE_MODULE/helm pin .Version $HELM)
  go -C "$KUBE_MODULE/helm" build -v "${GO_FLAGS[@]}" -ldflags "-s -w -X $HELM/internal/version.version=$name" \
    -o "$bin/helm" $HELM/cmd/helm 2>&1 | count_packages

  step "Building runc and pause"
  CGO_ENABLED=1 CC=${CROSS_CC:-gcc} go -C "$KUBE_MODULE/runc" build "${RUNC_FLAGS[@]}" \
    -ldflags '-s -w -linkmode external -extldflags -static' -o "$bin/runc" github.com/opencontainers/runc
  "${CROSS_CC:-gcc}" -Os -static -s -DVERSION="$(pin .Version k8s.io/kubernetes)" -o "$1/pause" \
    "$(pin .Dir k8s.io/kubernetes)/build/pause/linux/pause.c"
}

upstream_key() { (cd "$ROOT" && digest cmd/kube/*.go cmd/kube/{,helm/,runc/}go.{mod,sum} scripts/lib/upstream.sh); }
