//! How long writes through an agent pause when one of three servers is lost.

use anyhow::{Context, Result};
use coracle_tests::cluster::{Writer, joining};
use coracle_tests::{Host, Lan, Machine, Server, wait_for};

/// Enough writes to outlast the failover, at about eight a second.
const WRITES: usize = 80;
const ROUNDS: usize = 3;

fn wait_until_well(server: &Host) {
    wait_for("three members", || server.command("test \"$(coracle member ls | grep -c 'voter *well')\" = 3").attempt());
    wait_for("the API", || server.kubectl("get --raw /readyz").attempt());
}

pub fn run() -> Result<()> {
    let lan = Lan::boot();
    let (hosts, edge) = ([lan.host("a", 2), lan.host("b", 3), lan.host("c", 4)], lan.host("edge", 5));
    let mut servers = vec![Server::start(&hosts[0], "--disable-agent --cluster-init")];
    for host in &hosts[1..] {
        servers.push(Server::start(host, &format!("--disable-agent {}", joining(&hosts[0], 2, "token", host))));
    }
    let _agent = Server::launch(&edge, &format!("agent {}", joining(&hosts[0], 2, "agent-token", &edge))).ready();
    let writer = Writer::start(&hosts[0], &edge);

    println!("| Lost | How | Longest pause |\n|---|---|---|");
    for (how, role) in ["killed", "cut off"]
        .into_iter()
        .flat_map(|how| ["leader", "follower"].repeat(ROUNDS).into_iter().map(move |role| (how, role)))
    {
        hosts.iter().for_each(wait_until_well);
        writer.wait_for_more(WRITES / 2);
        let leads =
            |host: &Host| host.run("curl -s 127.0.0.1:2381/metrics | grep '^etcd_server_is_leader'").ends_with('1');
        let mut all = (2..).zip(hosts.iter().zip(&mut servers));
        let (number, (host, server)) =
            all.find(|(_, (host, _))| leads(host) == (role == "leader")).context("there is no leader")?;
        let from = writer.acknowledged().len() - 1;
        if how == "killed" {
            server.kill()
        } else {
            lan.cut_off(number)
        }
        writer.wait_for_more(WRITES);
        let pause = writer.acknowledged()[from..].windows(2).map(|pair| pair[1].1 - pair[0].1).fold(0.0, f64::max);
        println!("| {} ({role}) | {how} | {pause:.1} s |", host.run("hostname"));
        if how == "killed" {
            *server = Server::start(host, "--disable-agent")
        } else {
            lan.reconnect(number)
        }
        wait_until_well(host);
        writer.assert_all_are_on(host);
    }
    println!("\nAll {} acknowledged writes were kept.", writer.acknowledged().len());
    Ok(())
}
