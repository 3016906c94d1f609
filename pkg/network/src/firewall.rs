//! Chooses between nftables and iptables, and applies our rules with it.

use std::path::PathBuf;

use coracle_host::{command, kernel};
use ipnet::IpNet;

use crate::iptables::{self, Scope};
use crate::{Error, nftables};

/// What kube-proxy's nftables mode needs.
const NFTABLES_KERNEL: (u32, u32) = (5, 13);
const NFTABLES_TOOL: [u32; 3] = [1, 0, 1];

#[derive(Clone, Debug, PartialEq)]
pub enum Firewall {
    Nftables { nft: PathBuf },
    Iptables,
}

impl Firewall {
    /// Finds the best one that works here. Changes nothing.
    pub async fn detect() -> Result<Self, Error> {
        if let Some(nft) = nftables::find().await
            && kernel::release().is_some_and(|release| release >= NFTABLES_KERNEL)
            && command::run(&nft, &["--version"], "").await.is_ok_and(|banner| is_recent(&banner))
        {
            return Ok(Self::Nftables { nft });
        }
        let iptables = command::find("iptables").ok_or(Error::NoFirewall)?;
        command::run(&iptables, &["-w", "-t", "nat", "-S", "POSTROUTING"], "").await.map_err(|_| Error::NoFirewall)?;
        Ok(Self::Iptables)
    }

    /// As kube-proxy and the CNI plugins call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nftables { .. } => "nftables",
            Self::Iptables => "iptables",
        }
    }

    /// Masquerades what leaves the pod ranges, and lets pods' packets be forwarded and reach `ports`.
    ///
    /// A packet must pass every table, so accepting it in our own cannot undo a drop in another. Docker and ufw drop by
    /// the policy of iptables' own chains, so the exception has to go there. It is added whatever the policy is now,
    /// because Docker may start later.
    pub(crate) async fn ensure_rules(&self, pods: &[IpNet], ports: HostPorts) -> Result<(), Error> {
        let Self::Nftables { nft } = self else {
            return iptables::ensure_rules(pods, ports, Scope::FilterAndNat).await;
        };
        nftables::ensure_nat(nft, pods).await?;
        match command::find("iptables") {
            Some(_) => iptables::ensure_rules(pods, ports, Scope::Filter).await,
            None => nftables::ensure_forwarding(nft, pods).await,
        }
    }
}

/// The ports on the host behind the `kubernetes` and `kube-dns` Services.
#[derive(Clone, Copy, Debug)]
pub struct HostPorts {
    pub api: u16,
    pub dns: u16,
}

/// A pod range that a running firewalld does not know. It owns its table, so only its own command can add one.
pub async fn untrusted_by_firewalld(pods: &[IpNet]) -> Option<IpNet> {
    let rules = command::run(&command::find("nft")?, &["list", "table", "inet", "firewalld"], "").await.ok()?;
    pods.iter().copied().find(|range| !rules.contains(&range.to_string()))
}

fn is_recent(banner: &str) -> bool {
    let version = banner.split_whitespace().find_map(|word| word.strip_prefix('v')).unwrap_or_default();
    version.split('.').map_while(|number| number.parse::<u32>().ok()).ge(NFTABLES_TOOL)
}

pub async fn remove_policy_table() -> Result<(), Error> {
    let Some(nft) = nftables::find().await else { return Ok(()) };
    // It fails if there is no such table.
    let _ = command::run(&nft, &["delete", "table", "inet", crate::POLICY_TABLE], "").await;
    Ok(())
}

pub async fn remove_own_rules() -> Result<(), Error> {
    remove_policy_table().await?;
    if let Some(nft) = nftables::find().await {
        nftables::ensure_forwarding(&nft, &[]).await?;
    }
    remove(&[nftables::TABLE], &[iptables::PREFIX]).await
}

/// Removes the rules of the kubelet, kube-proxy and the host port plugin. Podman and others use `CNI-` chains too, so
/// of those only the host port chains of our own network go.
pub async fn remove_kubernetes_rules() -> Result<(), Error> {
    remove(&["kube-proxy", "cni_hostport"], &["KUBE-"]).await?;
    iptables::remove_host_ports().await
}

/// The kubelet makes its own chains again.
pub async fn remove_proxy_rules() -> Result<(), Error> {
    remove(&["kube-proxy"], &["KUBE-"]).await
}

async fn remove(tables: &[&str], chain_prefixes: &[&str]) -> Result<(), Error> {
    iptables::remove_chains(chain_prefixes).await?;
    let Some(nft) = nftables::find().await else { return Ok(()) };
    nftables::remove_tables(&nft, tables).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nft_must_be_1_0_1_or_later() {
        let banners = ["nftables v0.9.8 (E.D.S.)", "nftables v1.0.0", "nftables v1.0.1 (x)", "nftables v1.1.0", "?"];
        assert_eq!(banners.map(is_recent), [false, false, true, true, false]);
    }
}
