//! The server's memory as simulated agents join and hold their tunnels.

use anyhow::{Context, Result};
use coracle_tests::cluster::joining;
use coracle_tests::{Lan, Machine, Server, program, wait_for};

use crate::meter;

const STEP: u32 = 50;
const AGENTS: u32 = 200;

pub fn run() -> Result<()> {
    let lan = Lan::boot();
    let (api, crowd) = (lan.host("api", 2), lan.host("crowd", 3));
    let _server = Server::start(&api, "--disable-agent");
    crowd.upload(&program("CORACLE_BENCH_CROWD"), "/usr/local/bin/crowd");
    joining(&api, 2, "agent-token", &crowd);
    let anonymous_kib = || -> Result<u64> {
        Ok(meter::memory(&api)?
            .iter()
            .find(|process| process.program == "coracle")
            .context("the server is gone")?
            .anonymous_kib)
    };

    let (alone, mut groups) = (anonymous_kib()?, Vec::new());
    println!("| Agents | The server's anonymous memory | For each agent |\n|---|---|---|\n| 0 | {alone} KiB | |");
    for last in (STEP..=AGENTS).step_by(STEP as usize) {
        let first = last - STEP + 1;
        let mut group = crowd.start("crowd", &format!("crowd {}:6443 token agents {first} {last}", Lan::address(2)));
        group.wait_for_log("all have joined");
        groups.push(group);
        // Each simulated agent answers a request through its tunnel with its number.
        let reach_all = format!(
            "for n in $(seq {first} {last}); do
               curl -sv --unix-socket /var/lib/coracle/server/egress.sock -X CONNECT --request-target crowd-$n:1 http://proxy 2>&1 |
                 grep -c \"reached agent $n\"
             done"
        );
        wait_for("every tunnel", || api.command(&reach_all).attempt());
        let now = anonymous_kib()?;
        println!("| {last} | {now} KiB | {} KiB |", now.saturating_sub(alone) / u64::from(last));
    }
    Ok(())
}
