package main

import (
	"context"
	"fmt"
	"os"

	_ "github.com/containerd/containerd/v2/cmd/containerd/builtins"
	daemon "github.com/containerd/containerd/v2/cmd/containerd/command"
	client "github.com/containerd/containerd/v2/cmd/ctr/app"
)

func containerd() int {
	return report("containerd", daemon.App().Run(context.Background(), os.Args))
}

func ctr() int {
	return report("ctr", client.New().Run(context.Background(), os.Args))
}

func report(program string, err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", program, err)
	return 1
}
