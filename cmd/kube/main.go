// Command kube holds the large upstream programs in one file, so that they share code on disk and in memory.
// It runs the program whose name it was called by. It has no logic of its own.
package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Each program returns its exit status.
var programs = map[string]func() int{
	"containerd":              containerd,
	"ctr":                     ctr,
	"etcd":                    etcd,
	"etcd-restore":            etcdRestore,
	"kube-apiserver":          apiServer,
	"kube-controller-manager": controllerManager,
	"kube-proxy":              kubeProxy,
	"kube-scheduler":          scheduler,
	"kubectl":                 kubectl,
	"kubelet":                 kubelet,
}

func main() {
	run, known := programs[filepath.Base(os.Args[0])]
	if !known {
		names := strings.Join(slices.Sorted(maps.Keys(programs)), ", ")
		fmt.Fprintf(os.Stderr, "call this program through a link named one of: %s\n", names)
		os.Exit(2)
	}
	os.Exit(run())
}
