// Command etcdctl is etcd's own client, which the tests aim at Coracle. It is not bundled.
package main

import "go.etcd.io/etcd/etcdctl/v3/ctlv3"

func main() {
	ctlv3.MustStart()
}
