//! Our rules, for `nft`. Only addresses and our own names are ever written into a script.

use std::path::{Path, PathBuf};

use coracle_host::command;
use ipnet::IpNet;
use serde_json::Value;

use crate::Error;

pub const TABLE: &str = "coracle";
/// Marks the rules that we add to a chain that is not ours.
const MARK: &str = "coracle pods";

/// `nft`, if it is installed and the kernel answers it.
pub async fn find() -> Option<PathBuf> {
    let nft = command::find("nft")?;
    command::run(&nft, &["list", "tables"], "").await.ok().map(|_| nft)
}

fn family(range: &IpNet) -> &'static str {
    if range.addr().is_ipv4() { "ip" } else { "ip6" }
}

/// One script is one transaction.
async fn apply(nft: &Path, script: &str) -> Result<(), Error> {
    if !script.is_empty() {
        command::run(nft, &["-f", "-"], script).await?;
    }
    Ok(())
}

/// Adding first makes the deletion succeed whether or not the table exists.
fn render_removal(table: &str) -> String {
    ["ip", "ip6"].map(|family| format!("add table {family} {table}\ndelete table {family} {table}\n")).concat()
}

fn render_nat(range: &IpNet) -> String {
    let (ip, multicast) = (family(range), crate::iptables::multicast(range));
    format!(
        "table {ip} {TABLE} {{
  chain egress {{
    type nat hook postrouting priority srcnat; policy accept;
    {ip} saddr {range} {ip} daddr != {range} {ip} daddr != {multicast} masquerade fully-random
  }}
}}
"
    )
}

pub async fn ensure_nat(nft: &Path, pods: &[IpNet]) -> Result<(), Error> {
    apply(nft, &(render_removal(TABLE) + &pods.iter().map(render_nat).collect::<String>())).await
}

pub async fn remove_tables(nft: &Path, tables: &[&str]) -> Result<(), Error> {
    apply(nft, &tables.iter().map(|table| render_removal(table)).collect::<String>()).await
}

/// Makes iptables' FORWARD chains accept exactly `pods`, for a host where the program that made them brought its own
/// iptables, as Docker's snap does.
pub async fn ensure_forwarding(nft: &Path, pods: &[IpNet]) -> Result<(), Error> {
    for ip in ["ip", "ip6"] {
        // It fails if there is no such chain, and then nothing drops there.
        if let Ok(listing) = command::run(nft, &["--json", "list", "chain", ip, "filter", "FORWARD"], "").await {
            apply(nft, &plan_forwarding(ip, &serde_json::from_str(&listing).unwrap_or_default(), pods)).await?;
        }
    }
    Ok(())
}

fn plan_forwarding(ip: &str, listing: &Value, pods: &[IpNet]) -> String {
    let rules = listing["nftables"].as_array().into_iter().flatten().map(|item| &item["rule"]);
    let old = rules.filter(|rule| rule["comment"] == MARK).filter_map(|rule| rule["handle"].as_u64());
    let new = pods.iter().filter(|range| family(range) == ip).flat_map(|range| {
        ["saddr", "daddr"]
            .map(|end| format!("add rule {ip} filter FORWARD {ip} {end} {range} accept comment \"{MARK}\"\n"))
    });
    old.map(|handle| format!("delete rule {ip} filter FORWARD handle {handle}\n")).chain(new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_rules_in_a_foreign_chain_are_replaced() {
        let listing = serde_json::json!({ "nftables": [
            { "chain": { "handle": 1 } },
            { "rule": { "handle": 2, "comment": "docker" } },
            { "rule": { "handle": 3, "comment": MARK } },
        ]});
        let pods = ["10.42.0.0/16", "fd00::/56"].map(|range| range.parse().unwrap());
        assert_eq!(
            plan_forwarding("ip", &listing, &pods),
            "delete rule ip filter FORWARD handle 3\n\
             add rule ip filter FORWARD ip saddr 10.42.0.0/16 accept comment \"coracle pods\"\n\
             add rule ip filter FORWARD ip daddr 10.42.0.0/16 accept comment \"coracle pods\"\n"
        );
    }
}
