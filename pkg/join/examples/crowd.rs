//! Many agents that only join and hold their tunnels, for `scripts/bench scale`.
//!
//! Usage: crowd HOST:PORT TOKEN_FILE FOLDER FIRST LAST

use std::sync::Arc;

use coracle_join::protocol::NameClaim;
use coracle_join::{Applicant, Links, Tunnels, persist};
use coracle_pki::{Holder, JoinToken};
use coracle_tunnel::Dial;
use coracle_workflow::Cause;
use tokio::sync::watch;

#[tokio::main]
async fn main() -> Result<(), Cause> {
    let [server, token, folder, first, last]: [String; 5] =
        std::env::args().skip(1).collect::<Vec<_>>().try_into().map_err(|_| "give five arguments")?;
    let token = JoinToken::parse(&std::fs::read_to_string(token)?)?;
    let (_seeds, seeds) = watch::channel(vec![server.clone()]);
    // An error that names the agent shows that a request came through its tunnel.
    let agent = async |number: u32| {
        let claim = NameClaim { name: format!("crowd-{number}"), password: coracle_pki::random_hex::<16>()? };
        let node_password = claim.password.clone();
        let dir = std::path::Path::new(&folder).join(&claim.name);
        let applicant = Applicant::ensure(&dir, claim)?;
        let joined = persist(|| applicant.join(&server, Some(&token), &[])).await?;
        let holder = Holder { cert: dir.join("client-kubelet.crt"), key: joined.credentials.kubelet.key };
        std::fs::write(&holder.cert, joined.credentials.kubelet.cert)?;
        let dial: Dial = Arc::new(move |_, _| Box::pin(async move { Err(format!("reached agent {number}")) }));
        tokio::spawn(
            Links::new(&joined.grant.server_ca, &holder, Some(Tunnels { dial, node_password }), None)?
                .run(seeds.clone()),
        );
        Ok::<_, Cause>(())
    };
    futures::future::try_join_all((first.parse()?..=last.parse()?).map(agent)).await?;
    println!("all have joined");
    std::future::pending().await
}
