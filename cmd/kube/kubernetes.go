package main

import (
	"context"
	"os"
	"time"
	_ "time/tzdata" // CronJobs name time zones, and small hosts may have no zone files.

	encryptioncontroller "k8s.io/apiserver/pkg/server/options/encryptionconfig/controller"
	_ "k8s.io/client-go/plugin/pkg/client/auth"
	"k8s.io/client-go/transport"
	"k8s.io/component-base/cli"
	"k8s.io/component-base/logs"
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"
	kubectlcmd "k8s.io/kubectl/pkg/cmd"
	kubectlutil "k8s.io/kubectl/pkg/cmd/util"
	apiserverapp "k8s.io/kubernetes/cmd/kube-apiserver/app"
	controllerapp "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	proxyapp "k8s.io/kubernetes/cmd/kube-proxy/app"
	schedulerapp "k8s.io/kubernetes/cmd/kube-scheduler/app"
	kubeletapp "k8s.io/kubernetes/cmd/kubelet/app"
)

// Upstream looks at these files every five minutes and every minute, and has no flag for either.
func init() {
	transport.CertCallbackRefreshDuration = 10 * time.Second
	encryptioncontroller.EncryptionConfigFileChangePollDuration = 3 * time.Second
}

func apiServer() int { return cli.Run(apiserverapp.NewAPIServerCommand()) }

func controllerManager() int { return cli.Run(controllerapp.NewControllerManagerCommand()) }

func scheduler() int { return cli.Run(schedulerapp.NewSchedulerCommand()) }

func kubelet() int { return cli.Run(kubeletapp.NewKubeletCommand(context.Background())) }

func kubeProxy() int { return cli.Run(proxyapp.NewProxyCommand()) }

func kubectl() int {
	// Plugins and kuberc are resolved before flags are parsed, and honour -v too.
	// A bad level is reported by the flag parser.
	_, _ = logs.GlogSetter(kubectlcmd.GetLogVerbosity(os.Args))
	kubectlutil.CheckErr(cli.RunNoErrOutput(kubectlcmd.NewDefaultKubectlCommand()))
	return 0
}
