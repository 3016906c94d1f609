//! A node of upstream's own programs, one process each, on etcd.
//!
//! A setting differs from upstream's default only where a secure lone node, or a test host, needs it to.

use std::fs;
use std::path::PathBuf;

use coracle_tests::{Host, Https, KeyPair, Machine, NODE_ADDRESS, Service, example_image, wait_for, wait_until};
use serde_json::json;

use crate::footprint::Distribution;

const DIR: &str = "/etc/kubernetes";
const POD_RANGE: &str = "10.42.0.0/24";

const IDENTITIES: [(&str, &str); 5] = [
    ("admin", "/O=system:masters/CN=admin"),
    ("kube-controller-manager", "/CN=system:kube-controller-manager"),
    ("kube-scheduler", "/CN=system:kube-scheduler"),
    ("kube-proxy", "/CN=system:kube-proxy"),
    ("kubelet", "/O=system:nodes/CN=system:node:node"),
];

const CONTAINERD: &str = r#"
version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "localhost/coracle-pause:bundled"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
"#;

/// On cgroup v2 a host's root must be empty of processes before it can hand controllers down to pods.
const VACATE_CGROUP_ROOT: &str = "
cd /sys/fs/cgroup
if [ -f cgroup.controllers ]; then
    mkdir init; echo 1 >init/cgroup.procs; echo 0 >init/cgroup.procs
    sed 's/[^ ]*/+&/g' cgroup.controllers >cgroup.subtree_control
fi";

pub struct Stock {
    pub programs: PathBuf,
}

impl Distribution for Stock {
    const NAME: &str = "Stock";
    const KUBECONFIG: &str = "/etc/kubernetes/admin.yaml";
    const PROGRAMS: &str = "/opt/stock /opt/cni/bin";

    fn install(&self, host: &Host) {
        for (from, to) in [("bin", "/opt/stock/bin"), ("cni", "/opt/cni/bin")] {
            for file in fs::read_dir(self.programs.join(from)).expect("cannot list the stock programs").flatten() {
                host.upload(&file.path(), &format!("{to}/{}", file.file_name().display()));
            }
        }
        host.upload(&self.programs.join("pause.tar"), "/opt/stock/pause.tar");
        host.upload(&example_image(), "/root/busybox.tar");
        host.run("ln -sf /opt/stock/bin/* /usr/local/bin; echo 1 >/proc/sys/net/ipv4/ip_forward");
        host.run(VACATE_CGROUP_ROOT);
        write_credentials(host);
        write_node_settings(host);
    }

    /// Each program starts as soon as it can work, so that none loses time to a back-off.
    fn launch<'h>(&self, host: &'h Host) -> Vec<Box<dyn Service + 'h>> {
        let start = |name, flags: &str| host.start(name, &format!("{name} {flags}"));
        let client = |name, flags: &str| start(name, &format!("--kubeconfig {DIR}/{name}.yaml {flags}"));
        let api_server = format!(
            "--etcd-servers http://127.0.0.1:2379 --service-cluster-ip-range 10.43.0.0/16 \
             --tls-cert-file {DIR}/server.crt --tls-private-key-file {DIR}/server.key --client-ca-file {DIR}/ca.crt \
             --service-account-key-file {DIR}/server.crt --service-account-signing-key-file {DIR}/server.key \
             --service-account-issuer https://kubernetes.default.svc \
             --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction"
        );
        let mut services = vec![
            start("etcd", "--data-dir /var/lib/etcd"),
            start("containerd", ""),
            start("kube-apiserver", &api_server),
        ];
        let import = "for archive in /opt/stock/pause.tar busybox.tar; do ctr -n k8s.io images import $archive; done";
        wait_for("the images to be imported", || host.command(import).attempt());
        let anyone = Https::anonymous(host, &format!("{DIR}/ca.crt")).with(&["--fail"]);
        wait_until("ok", || Ok(anyone.get("/readyz")?.body));
        services.extend([
            client("kube-controller-manager", "--leader-elect=false --use-service-account-credentials"),
            client("kube-scheduler", "--leader-elect=false"),
            client("kubelet", &format!("--config {DIR}/kubelet.json --node-ip {NODE_ADDRESS}")),
            client("kube-proxy", "--proxy-mode nftables --conntrack-max-per-core 0 --oom-score-adj 0"),
        ]);
        services
    }
}

fn write_credentials(host: &Host) {
    let ca = KeyPair::new_authority(host, &format!("{DIR}/ca"));
    ca.issue_server(host, &format!("{DIR}/server"), "127.0.0.1");
    let embed = |file: String| host.run(&format!("base64 -w 0 {file}"));
    for (name, subject) in IDENTITIES {
        let pair = ca.issue_client(host, &format!("{DIR}/{name}"), subject);
        let [ca, cert, key] = [ca.cert(), pair.cert(), pair.key()].map(embed);
        let kubeconfig = format!(
            "
current-context: stock
contexts: [{{name: stock, context: {{cluster: stock, user: stock}}}}]
clusters:
- name: stock
  cluster:
    server: https://127.0.0.1:6443
    certificate-authority-data: {ca}
users:
- name: stock
  user:
    client-certificate-data: {cert}
    client-key-data: {key}
"
        );
        host.write(&format!("{DIR}/{name}.yaml"), &kubeconfig);
    }
}

fn write_node_settings(host: &Host) {
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": format!("{DIR}/ca.crt")}},
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        // How full the machine's disk is must not decide whether the pod runs.
        "evictionHard": {"memory.available": "100Mi", "nodefs.available": "100Mi", "imagefs.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    });
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "stock",
        "plugins": [
            {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": POD_RANGE}},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    host.write(&format!("{DIR}/kubelet.json"), &kubelet.to_string());
    host.write("/etc/cni/net.d/stock.conflist", &network.to_string());
    host.write("/etc/containerd/config.toml", CONTAINERD);
}
