//! Our rules, for `iptables-restore`. Each change is planned from what `iptables-save` shows, and spares other chains.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use coracle_host::command;
use ipnet::IpNet;

use crate::{BRIDGE, Error, HostPorts};

pub const PREFIX: &str = "CORACLE-";
/// How the host port plugin marks its rules for our network, as `iptables-save` quotes it.
const HOST_PORT_MARK: &str = r#"dnat name: \"coracle\""#;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Filter,
    FilterAndNat,
}

pub fn multicast(range: &IpNet) -> &'static str {
    if range.addr().is_ipv4() { "224.0.0.0/4" } else { "ff00::/8" }
}

struct Tool {
    save: PathBuf,
    restore: PathBuf,
    is_ipv4: bool,
    is_default: bool,
}

impl Tool {
    /// The host's default iptables, and the legacy one too if something has loaded its tables.
    fn all() -> Vec<Self> {
        let mut tools = Vec::new();
        for (name, loaded, is_ipv4) in [("iptables", "ip_tables_names", true), ("ip6tables", "ip6_tables_names", false)]
        {
            let tool = |name: &str, is_default| {
                let (save, restore) =
                    (command::find(&format!("{name}-save"))?, command::find(&format!("{name}-restore"))?);
                Some(Self { save, restore, is_ipv4, is_default })
            };
            tools.extend(tool(name, true));
            if fs::read_to_string(format!("/proc/net/{loaded}")).is_ok_and(|tables| tables.contains("filter")) {
                tools.extend(tool(&format!("{name}-legacy"), false));
            }
        }
        tools
    }

    async fn load(&self) -> Result<String, Error> {
        Ok(command::run(&self.save, &[] as &[&str], "").await?)
    }

    async fn apply(&self, script: &str) -> Result<(), Error> {
        if !script.is_empty() {
            command::run(&self.restore, &["--noflush", "--wait"], script).await?;
        }
        Ok(())
    }
}

pub async fn ensure_rules(pods: &[IpNet], ports: HostPorts, scope: Scope) -> Result<(), Error> {
    for tool in Tool::all() {
        if let Some(range) = pods.iter().find(|range| range.addr().is_ipv4() == tool.is_ipv4) {
            let scope = if tool.is_default { scope } else { Scope::Filter };
            tool.apply(&plan_rules(&tool.load().await?, range, ports, scope)).await?;
        }
    }
    Ok(())
}

fn plan_rules(saved: &str, pods: &IpNet, ports: HostPorts, scope: Scope) -> String {
    let forward = [format!("-s {pods} -j ACCEPT"), format!("-d {pods} -j ACCEPT")];
    let input = [("tcp", ports.api), ("tcp", ports.dns), ("udp", ports.dns)]
        .map(|(protocol, port)| format!("-i {BRIDGE} -p {protocol} --dport {port} -j ACCEPT"));
    let mut script = plan_chain(saved, "filter", "FORWARD", &forward) + &plan_chain(saved, "filter", "INPUT", &input);
    if scope == Scope::FilterAndNat {
        let rules = [format!("-d {} -j RETURN", multicast(pods)), format!("-s {pods} ! -d {pods} -j MASQUERADE")];
        script += &plan_chain(saved, "nat", "POSTROUTING", &rules);
    }
    script
}

/// Fills our chain for `hook`. The jump to it goes after the administrator's own rules, but before one that refuses
/// everything else.
fn plan_chain(saved: &str, table: &str, hook: &str, rules: &[String]) -> String {
    let (chain, header, prefix) = (format!("{PREFIX}{hook}"), format!("*{table}"), format!("-A {hook} "));
    let section = saved.lines().skip_while(|line| *line != header).take_while(|line| *line != "COMMIT");
    let existing: Vec<&str> = section.filter_map(|line| line.strip_prefix(&prefix)).collect();
    let jump = match existing.iter().position(|rule| *rule == "-j DROP" || rule.starts_with("-j REJECT")) {
        _ if existing.iter().any(|rule| target(&format!(" {rule}")) == Some(&chain)) => String::new(),
        Some(index) => format!("-I {hook} {} -j {chain}\n", index + 1),
        None => format!("{prefix}-j {chain}\n"),
    };
    // Declaring a chain empties it.
    let rules: String = rules.iter().map(|rule| format!("-A {chain} {rule}\n")).collect();
    format!("{header}\n:{chain} - [0:0]\n{rules}{jump}COMMIT\n")
}

pub async fn remove_chains(prefixes: &[&str]) -> Result<(), Error> {
    remove(|table| chains(table).filter(|chain| prefixes.iter().any(|prefix| chain.starts_with(prefix))).collect())
        .await
}

pub async fn remove_host_ports() -> Result<(), Error> {
    remove(host_port_chains).await
}

/// The chains of our pods' host ports, and the plugin's common ones if nobody else uses them.
fn host_port_chains(table: &str) -> BTreeSet<&str> {
    let jumps = table.lines().filter(|rule| rule.starts_with("-A CNI-HOSTPORT-DNAT "));
    let (ours, theirs): (Vec<&str>, Vec<&str>) = jumps.partition(|rule| rule.contains(HOST_PORT_MARK));
    let common = chains(table).filter(|chain| theirs.is_empty() && chain.starts_with("CNI-HOSTPORT-"));
    ours.into_iter().filter_map(target).chain(common).collect()
}

async fn remove(choose: impl Fn(&str) -> BTreeSet<&str>) -> Result<(), Error> {
    for tool in Tool::all() {
        // A tool that the kernel does not support has made no rules.
        if let Ok(saved) = tool.load().await {
            tool.apply(&plan_removal(&saved, &choose)).await?;
        }
    }
    Ok(())
}

fn chains(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next())
}

fn target(rule: &str) -> Option<&str> {
    rule.rsplit_once(" -j ")?.1.split(' ').next()
}

fn plan_removal(saved: &str, choose: impl Fn(&str) -> BTreeSet<&str>) -> String {
    let mut script = String::new();
    for table in saved.split_inclusive("\nCOMMIT\n") {
        let doomed = choose(table);
        let Some(header) = table.lines().find(|line| line.starts_with('*')).filter(|_| !doomed.is_empty()) else {
            continue;
        };
        let is_doomed = |chain: Option<&str>| chain.is_some_and(|chain| doomed.contains(chain));
        let rules = table.lines().filter_map(|line| line.strip_prefix("-A "));
        let jumps_in = rules.filter(|rule| !is_doomed(rule.split(' ').next()) && is_doomed(target(rule)));
        script += &format!("{header}\n");
        script.extend(doomed.iter().map(|chain| format!(":{chain} - [0:0]\n")));
        script.extend(jumps_in.map(|rule| format!("-D {rule}\n")));
        script.extend(doomed.iter().map(|chain| format!("-X {chain}\n")));
        script += "COMMIT\n";
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(saved: &str) -> String {
        plan_rules(saved, &"10.42.0.0/16".parse().unwrap(), HostPorts { api: 1, dns: 2 }, Scope::Filter)
    }

    #[test]
    fn a_jump_is_added_only_where_there_is_none() {
        let script = plan("*filter\n-A FORWARD -j CORACLE-FORWARD\nCOMMIT\n");
        assert!(script.contains("-A INPUT -j CORACLE-INPUT") && !script.contains("-j CORACLE-FORWARD"));
    }

    #[test]
    fn the_jump_comes_before_a_rule_that_refuses_everything() {
        let saved =
            "*mangle\n-A INPUT -j DROP\nCOMMIT\n*filter\n-A INPUT -s 10.0.0.1 -j DROP\n-A INPUT -j REJECT\nCOMMIT\n";
        assert!(plan(saved).contains("-I INPUT 2 -j CORACLE-INPUT"));
    }

    #[test]
    fn removal_spares_the_host_ports_of_other_software() {
        let saved = r#"*filter
:DOCKER - [0:0]
COMMIT
*nat
:CNI-HOSTPORT-DNAT - [0:0]
:CNI-DN-1 - [0:0]
:CNI-DN-2 - [0:0]
-A OUTPUT -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"coracle\" id: \"a\"" -j CNI-DN-1
-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"podman\" id: \"b\"" -j CNI-DN-2
COMMIT
"#;
        let expected = r#"*nat
:CNI-DN-1 - [0:0]
-D CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"coracle\" id: \"a\"" -j CNI-DN-1
-X CNI-DN-1
COMMIT
"#;
        assert_eq!(plan_removal(saved, host_port_chains), expected);
    }
}
