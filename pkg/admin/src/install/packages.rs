//! What a node needs from its host's distribution.

use std::process::Stdio;
use std::time::Duration;

use coracle_host::command;
use coracle_workflow::{Cause, Report};
use tokio::process::Command;
use tracing::info;

const DEADLINE: Duration = Duration::from_secs(900);
/// Each package manager, and its runs that install nftables.
const MANAGERS: [(&str, &[&str]); 5] = [
    ("apt-get", &["update -qq", "install -qq -y --no-install-recommends nftables"]),
    ("dnf", &["install -q -y nftables"]),
    ("zypper", &["--non-interactive install nftables"]),
    ("apk", &["add nftables"]),
    ("pacman", &["-S --noconfirm --needed nftables"]),
];

pub async fn ensure_firewall_tool() -> Result<(), Cause> {
    if command::find("nft").or_else(|| command::find("iptables")).is_some() {
        return Ok(());
    }
    let failed =
        |reason: String| format!("a node needs nft or iptables, and {reason}; install one, and run this again");
    let found = MANAGERS.into_iter().find_map(|(name, runs)| Some((command::find(name)?, runs)));
    let (manager, runs) = found.ok_or_else(|| failed("there is no package manager that Coracle knows".into()))?;
    info!("installing nftables");
    for words in runs {
        let mut run = Command::new(&manager);
        run.args(words.split(' ')).env("DEBIAN_FRONTEND", "noninteractive").stdin(Stdio::null());
        command::run_with(&mut run, "", DEADLINE).await.map_err(|error| failed(Report(&error).to_string()))?;
    }
    Ok(())
}
