//! Writes a page as a script for `nft`. Only addresses, numbers and our own names go into it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;

use crate::{Guarded, Page, Protocol, Rule};

/// Each family's word in a rule, its type, and whether it is IPv4.
const FAMILIES: [(&str, &str, bool); 2] = [("ip", "ipv4_addr", true), ("ip6", "ipv6_addr", false)];
/// What passes whatever the policies say.
const ALWAYS: &str =
    "ct state established,related accept; icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept";

/// Our own names.
pub struct Names {
    pub table: &'static str,
    pub bridge: &'static str,
    /// The ingress's user. Nothing else on the node is kept from its pods, so that probes work.
    pub caller: u32,
}

/// `admitted` gives each address the UID of the last pod that got it. It is newer than any pod's status.
fn holders<'a>(page: &'a Page, admitted: &BTreeMap<IpAddr, String>) -> BTreeMap<IpAddr, &'a Guarded> {
    let reported = page.pods.values().flat_map(|pod| pod.addresses.iter().map(move |address| (*address, pod)));
    let known = admitted.iter().filter_map(|(address, uid)| Some((*address, page.pods.get(uid)?)));
    reported.filter(|(address, _)| !admitted.contains_key(address)).chain(known).collect()
}

fn render_chain(name: &str, (ip, peer): (&str, &str), own: IpAddr, rules: &[Rule]) -> String {
    // A pod may always reach itself through a Service.
    let mut chain = format!("chain {name} {{\n{ip} {peer} {own} return\n");
    for Rule { peers, ports } in rules {
        peers.iter().for_each(|index| _ = write!(chain, "{ip} {peer} @{ip}_{index} "));
        if let Some((protocol, first, last)) = ports {
            let protocol = match protocol {
                Protocol::Tcp => 6,
                Protocol::Udp => 17,
                Protocol::Sctp => 132,
            };
            let last = if first == last { String::new() } else { format!("-{last}") };
            let _ = write!(chain, "meta l4proto {protocol} th dport {first}{last} ");
        }
        chain += "return\n";
    }
    chain + "drop\n}\n"
}

/// `None` if no pod is isolated. Only the script's own table is touched, and in one transaction.
pub fn render(page: &Page, admitted: &BTreeMap<IpAddr, String>, names: &Names) -> Option<String> {
    let (holders, mut chains) = (holders(page, admitted), String::new());
    let mut dispatch = |name: &str, (own, peer): (&str, &str), rules: fn(&Guarded) -> &Option<Vec<Rule>>| {
        let mut maps = String::new();
        for (ip, _, is_ipv4) in FAMILIES {
            let mut jumps = Vec::new();
            for (index, (address, pod)) in holders.iter().enumerate().filter(|(_, (it, _))| it.is_ipv4() == is_ipv4) {
                if let Some(rules) = rules(pod) {
                    chains += &render_chain(&format!("{name}_{index}"), (ip, peer), *address, rules);
                    jumps.push(format!("{address} : jump {name}_{index}"));
                }
            }
            if !jumps.is_empty() {
                let _ = writeln!(maps, "{ip} {own} vmap {{ {} }}", jumps.join(", "));
            }
        }
        format!("chain {name} {{\n{maps}}}\n")
    };
    let entries = dispatch("leaving", ("saddr", "daddr"), |pod| &pod.egress)
        + &dispatch("arriving", ("daddr", "saddr"), |pod| &pod.ingress);
    if chains.is_empty() {
        return None;
    }
    let mut sets = String::new();
    for (index, ranges) in page.sets.iter().enumerate() {
        for (ip, kind, is_ipv4) in FAMILIES {
            let own = Vec::from_iter(
                ranges.iter().filter(|range| range.addr().is_ipv4() == is_ipv4).map(ToString::to_string),
            );
            let elements = if own.is_empty() { String::new() } else { format!("elements = {{ {} }};", own.join(", ")) };
            let _ = writeln!(sets, "set {ip}_{index} {{ type {kind}; flags interval; {elements} }}");
        }
    }
    let Names { table, bridge, caller } = names;
    // Every pod also has a link-local address, which no policy names.
    let nameless = format!("iifname \"{bridge}\" ip6 saddr fe80::/10 drop");
    let hook = |hook: &str, rules: &str| {
        format!("chain {hook} {{ type filter hook {hook} priority -1; {ALWAYS}; {rules}; }}\n")
    };
    let hooks = hook(
        "forward",
        &format!("{nameless}; iifname \"{bridge}\" ip6 daddr fe80::/10 drop; jump leaving; jump arriving"),
    ) + &hook("input", &format!("{nameless}; jump leaving"))
        + &hook("output", &format!("meta skuid {caller} jump arriving"));
    Some(format!("{}table inet {table} {{\n{sets}{chains}{entries}{hooks}}}\n", render_removal(names)))
}

/// Adding first makes the deletion succeed whether or not the table exists.
pub fn render_removal(Names { table, .. }: &Names) -> String {
    format!("add table inet {table}\ndelete table inet {table}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_guarded_for_the_pod_that_got_it_last() {
        let address: IpAddr = [10, 42, 0, 5].into();
        let page = |addresses: &[IpAddr]| {
            let closed =
                Guarded { basis: String::new(), addresses: addresses.into(), ingress: Some(vec![]), egress: None };
            Page { sets: vec![], pods: [("closed".to_owned(), closed)].into() }
        };
        let check = |page: Page, holder: Option<&str>| {
            let admitted = holder.map(|uid| (address, uid.to_owned())).into_iter().collect();
            render(&page, &admitted, &Names { table: "t", bridge: "b", caller: 1 })
                .is_some_and(|it| it.contains("10.42.0.5 : jump"))
        };
        assert!(check(page(&[]), Some("closed")) && check(page(&[address]), None));
        assert!(!check(page(&[address]), Some("successor")) && !check(page(&[]), None));
    }
}
