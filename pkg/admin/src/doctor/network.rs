//! Ports, firewalls, and the way to other nodes' pods.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use coracle_api::NodeView;
use coracle_config::{Layout, NetworkSettings};
use coracle_host::{command, ports, privileges};
use coracle_network::{Card, Firewall};
use coracle_pki::Kubeconfig;
use futures::StreamExt;
use futures::future::join_all;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Finding;

const DEADLINE: Duration = Duration::from_secs(4);
const PEERS_AT_ONCE: usize = 32;

pub fn ports(wanted: &[(u16, &'static str)], is_running: bool) -> Vec<Finding> {
    if is_running || wanted.is_empty() {
        return vec![Finding::skipped(
            "ports",
            if is_running { "Coracle runs, and holds them" } else { "the settings are unknown" },
        )];
    }
    let check = |&(port, user): &(u16, &'static str)| {
        ports::check_free((Ipv4Addr::UNSPECIFIED, port).into(), user, "give Coracle another")
    };
    let taken = Vec::from_iter(
        wanted.iter().filter_map(|port| check(port).err()).map(|error| Finding::of_error("ports", &error)),
    );
    if taken.is_empty() { vec![Finding::ok("ports", format!("all {} are free", wanted.len()))] } else { taken }
}

pub async fn firewalls(network: Option<&NetworkSettings>) -> Vec<Finding> {
    if !privileges::is_root() {
        return vec![Finding::skipped("firewall", "only root may read it")];
    }
    let mut all = vec![match Firewall::detect().await {
        Ok(firewall) => Finding::ok("firewall", format!("Coracle's rules use {}", firewall.name())),
        Err(error) => Finding::of_error("firewall", &error),
    }];
    if let Some(range) = coracle_network::untrusted_by_firewalld(network.map_or(&[], |network| &network.pods)).await {
        let fix = format!("firewall-cmd --permanent --zone=trusted --add-source={range} && firewall-cmd --reload");
        all.push(Finding::failure("firewall", format!("firewalld drops the packets of the pods in {range}"), fix));
    }
    if let Some(ufw) = command::find("ufw")
        && command::run(&ufw, &["status"], "")
            .await
            .is_ok_and(|rules| rules.contains("Status: active") && !rules.contains("8472"))
    {
        let fix = "for each other node: ufw allow from ADDRESS to any port 2379,2380,6443,8472,51820 proto tcp (and again with udp)";
        all.push(Finding::warning("firewall", "ufw is on, and has no rule for the pod network between nodes", fix));
    }
    all
}

/// A node holds the first two addresses of its range. A refusal is an answer too.
async fn answers(view: &NodeView) -> bool {
    let knock = async |address: IpAddr| match timeout(DEADLINE, TcpStream::connect((address, 10250))).await {
        Ok(outcome) => outcome.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused),
        Err(_) => false,
    };
    let bridge = |base: IpAddr| match base {
        IpAddr::V4(base) => IpAddr::V4((base.to_bits() + 1).into()),
        IpAddr::V6(base) => IpAddr::V6((base.to_bits() + 1).into()),
    };
    let family = async |base: IpAddr| join_all([base, bridge(base)].map(knock)).await.contains(&true);
    !join_all(view.pod_ranges.iter().map(|range| family(range.network()))).await.contains(&false)
}

pub async fn peers(layout: &Layout) -> Vec<Finding> {
    let load = async {
        let (mut nodes, mirror) = coracle_api::mirror_nodes(
            coracle_api::connect(&Kubeconfig::load(&layout.agent(), "kube-proxy")?).await.ok()?,
        );
        tokio::select! {
            never = mirror => match never {},
            listed = nodes.wait_for(Option::is_some) => listed.ok()?.clone(),
        }
    };
    let Ok(Some(mut nodes)) = timeout(DEADLINE, load).await else {
        return vec![Finding::skipped("peers", "no node runs here, or the API cannot be asked for the others")];
    };
    let is_own =
        |view: &NodeView| view.internal_ips.iter().any(|&address| std::net::UdpSocket::bind((address, 0)).is_ok());
    nodes.retain(|_, view| view.annotations.contains_key(Card::ANNOTATION) && !is_own(view));
    let visit = async |(name, view): (&String, &NodeView)| {
        let fix = "check that it runs, and let UDP 8472 (vxlan) or 51820 (WireGuard) through between the nodes. \
                   With host-gw they must share a link, and a node answers only once it has run a pod";
        (!answers(view).await)
            .then(|| Finding::failure("peers", format!("{name} does not answer over the pod network"), fix))
    };
    let silent: Vec<_> = futures::stream::iter(&nodes).map(visit).buffered(PEERS_AT_ONCE).collect().await;
    match (nodes.len(), Vec::from_iter(silent.into_iter().flatten())) {
        (0, _) => vec![Finding::skipped("peers", "no other node is on Coracle's pod network")],
        (count, silent) if silent.is_empty() => {
            vec![Finding::ok("peers", format!("{count} of {count} answer over the pod network"))]
        }
        (_, silent) => silent,
    }
}
