package main

import (
	"os"

	"go.etcd.io/etcd/etcdutl/v3/etcdutl"
	"go.etcd.io/etcd/server/v3/etcdmain"
)

// etcdRestore is `etcdutl snapshot restore`.
func etcdRestore() int {
	if etcdutl.NewSnapshotRestoreCommand().Execute() != nil {
		return 1
	}
	return 0
}

func etcd() int {
	etcdmain.Main(os.Args)
	return 0
}
