//! The node: containerd, the kubelet, kube-proxy and the DNS child, fitted to the machine that they run on.
//!
//! Invariant: stopping or restarting Coracle never touches a pod; only [`kill_all`] does. This crate holds no CA key.

mod claim;
mod containerd;
mod dns;
mod features;
mod images;
mod kill_all;
mod kubelet;
mod machine;
mod node;
mod pod_network;
mod proxy;
mod reach;
mod registries;
mod runtimes;

use std::io;
use std::path::PathBuf;

pub use claim::{last_data_dir, owns_kubelet_dir};
use coracle_config::KUBELET_DIR;
use coracle_host::command::CommandError;
use coracle_host::files::FileError;
use coracle_host::ports::PortInUse;
use coracle_host::process::Unkillable;
pub use dns::{DNS_COMMAND, check_dns_port, serve_dns, share_dns_certificate};
pub use images::Images;
pub use kill_all::{Killed, POD_GRACE, kill_all};
pub use machine::Machine;
pub use node::{Credentials, Node};
pub use pod_network::OWN_ADDRESSES;
pub use runtimes::{RUNTIMES, is_known_runtime};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a node needs root; run this with sudo, or add --disable-agent for a control plane alone")]
    NotRoot,
    #[error("taking a node down needs root; run this with sudo")]
    KillNeedsRoot,
    #[error("a node needs the capabilities SYS_ADMIN and NET_ADMIN; if this is a container, make it privileged")]
    Unprivileged,
    #[error(
        "the {0} cgroup controller is not available; add `cgroup_enable={0}` to the kernel's command line \
         (/boot/firmware/cmdline.txt on a Raspberry Pi) and reboot, or give it to this container"
    )]
    MissingController(&'static str),
    #[error("another Kubernetes node runs on this machine ({program}, process {pid}); stop it first")]
    AnotherNode { program: String, pid: u32 },
    #[error(
        "{KUBELET_DIR} holds the pods of another Kubernetes node, whose volumes a new kubelet would delete; \
         stop that node's pods, and move {KUBELET_DIR}/pods aside"
    )]
    ForeignPods,
    #[error(
        "a node with the data dir {0} was started here, and its pods may still run; use that data dir, or run `coracle killall`"
    )]
    OtherDataDir(PathBuf),
    #[error("{0} is still mounted; unmount it, and run this again")]
    StillMounted(PathBuf),
    #[error(
        "--default-runtime is {name}, but this machine has only {found}; install it, or define it in containerd's config.d"
    )]
    UnknownRuntime { name: String, found: String },
    #[error(transparent)]
    TimedOut(#[from] coracle_workflow::TimedOut),
    #[error("cannot start the DNS server")]
    Dns(#[source] io::Error),
    #[error(transparent)]
    DnsServer(#[from] coracle_dns::Error),
    #[error(transparent)]
    PortInUse(#[from] PortInUse),
    #[error(transparent)]
    Network(#[from] coracle_network::Error),
    #[error(transparent)]
    Supervisor(#[from] coracle_supervisor::Error),
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),
    #[error(transparent)]
    Api(#[from] coracle_api::Error),
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    Unkillable(#[from] Unkillable),
    #[error(transparent)]
    File(#[from] FileError),
}
