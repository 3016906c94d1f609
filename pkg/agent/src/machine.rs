//! What this machine offers a node, and whether one may start on it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use coracle_config::{KUBELET_DIR, Layout, NodeSettings};
use coracle_host::cgroup::{Cgroups, Version};
use coracle_host::privileges::{self, Capability};
use coracle_host::process::Process;
use coracle_host::{kernel, ports};
use coracle_network::Firewall;

use crate::{Error, claim, kubelet, proxy};

#[derive(Clone, Debug)]
pub struct Machine {
    pub firewall: Firewall,
    pub(crate) cgroups: Cgroups,
    /// Then systemd owns the cgroup tree, and must be asked for cgroups.
    pub(crate) has_systemd: bool,
    /// Lowering an OOM score takes CAP_SYS_RESOURCE, which containers often lack.
    pub(crate) may_protect_processes: bool,
    /// Of the kubelet's and of containerd's file system.
    pub(crate) disk_sizes: [Option<u64>; 2],
}

impl Machine {
    /// Fails for a user who cannot run a node. It comes before all else, which would fail less clearly.
    pub fn check_privileges() -> Result<(), Error> {
        if !privileges::is_root() {
            return Err(Error::NotRoot);
        }
        if privileges::has(Capability::SysAdmin) && privileges::has(Capability::NetAdmin) {
            return Ok(());
        }
        Err(Error::Unprivileged)
    }

    /// Fails if a node would share the machine with another one. Changes nothing.
    pub fn check_alone(layout: &Layout) -> Result<(), Error> {
        match find_node() {
            Some((program, pid)) => Err(Error::AnotherNode { program, pid }),
            None => claim::check(layout),
        }
    }

    pub fn check_controllers(cgroups: &Cgroups) -> Result<(), Error> {
        missing_controller(cgroups).map_or(Ok(()), |controller| Err(Error::MissingController(controller)))
    }

    /// Fails if a node cannot run here. Changes nothing.
    pub async fn inspect(settings: &NodeSettings, layout: &Layout) -> Result<Self, Error> {
        let cgroups = Cgroups::load()?;
        Self::check_controllers(&cgroups)?;
        let port = |flag, default| settings.kubelet.get(flag).and_then(|port| port.parse().ok()).unwrap_or(default);
        let anywhere = |port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
        ports::check_free(
            anywhere(port("port", kubelet::PORT)),
            "the kubelet",
            "choose another with --kubelet-arg port=PORT",
        )?;
        let otherwise = "choose another with --kubelet-arg healthz-port=PORT";
        ports::check_free(
            (Ipv4Addr::LOCALHOST, port("healthz-port", kubelet::HEALTH_PORT)).into(),
            "the kubelet",
            otherwise,
        )?;
        if let Some(address) = settings.kube_proxy.as_ref().and_then(proxy::health_address) {
            ports::check_free(
                address,
                "kube-proxy",
                "choose another with --kube-proxy-arg healthz-bind-address=IP:PORT",
            )?;
        }
        Ok(Self {
            firewall: Firewall::detect().await?,
            cgroups,
            has_systemd: kernel::runs_systemd(),
            may_protect_processes: privileges::has(Capability::SysResource),
            disk_sizes: [kernel::disk_size(Path::new(KUBELET_DIR)), kernel::disk_size(&layout.containerd())],
        })
    }
}

fn missing_controller(cgroups: &Cgroups) -> Option<&'static str> {
    let needed: &[&str] = match cgroups.version {
        Version::V1 => &["memory", "cpu", "cpuacct", "cpuset", "devices", "pids"],
        Version::V2 => &["memory", "cpu", "cpuset", "pids"],
    };
    needed.iter().copied().find(|&controller| !cgroups.controllers.contains(controller))
}

/// The name and pid of a program that runs a Kubernetes node in our network namespace.
pub fn find_node() -> Option<(String, u32)> {
    let neighbours = Process::all().into_iter().filter(Process::shares_our_network);
    neighbours.filter_map(|process| Some((node_program(&process.command_line())?, process.pid))).next()
}

/// The program's name, if this command line runs a Kubernetes node.
fn node_program(command_line: &[String]) -> Option<String> {
    // k3s rewrites its command line into one word with spaces.
    let mut words = command_line.iter().flat_map(|word| word.split_whitespace());
    let program = words.next()?.rsplit('/').next()?;
    let is_node = match program {
        "kubelet" | "kubelite" | "k3s-server" | "k3s-agent" => true,
        "k3s" | "microshift" => words.any(|word| ["server", "agent", "run"].contains(&word)),
        _ => false,
    };
    is_node.then(|| program.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_told_from_their_clients() {
        let is_node = |line: &str| node_program(&line.split('|').map(str::to_owned).collect::<Vec<_>>()).is_some();
        assert!(["/usr/bin/kubelet|--v=2", "/usr/local/bin/k3s server", "k3s|--debug|agent"].into_iter().all(is_node));
        assert!(!["k3s|kubectl|get|pods", "less|kubelet", "coracle|server", ""].into_iter().any(is_node));
    }

    #[test]
    fn a_raspberry_pi_as_shipped_lacks_the_memory_controller() {
        let controllers = ["cpuset", "cpu", "io", "pids"].map(str::to_owned).into();
        assert_eq!(missing_controller(&Cgroups { version: Version::V2, controllers }), Some("memory"));
    }
}
