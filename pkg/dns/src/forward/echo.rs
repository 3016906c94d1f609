//! Tells our own question, sent back by an upstream, from a second client that asks the same.
//!
//! Resolvers drop ids and options when they forward, so the two look alike. When a repeated question stays unanswered,
//! each upstream is sent a probe: a random label under the name in question, so that split DNS routes it the same way.
//! If a probe arrives here, its sender echoes, and that sender's repeats fail at once. The upstream stays in use,
//! because it may have other servers that do answer.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Mutex,
    time::Duration,
};

use hickory_proto::rr::Name;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

use super::{Question, exchange};
use crate::lock;

/// Most repeats are answered within this time, and so cause no probe.
const GRACE: Duration = Duration::from_millis(200);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a returned probe counts as proof.
const PROOF_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Echoes {
    probes: Mutex<Probes>,
    /// For each upstream that has returned a probe, the latest.
    proofs: watch::Sender<Vec<Proof>>,
}

#[derive(Default)]
struct Probes {
    sent: Option<Instant>,
    labels: Vec<(String, SocketAddr)>,
}

struct Proof {
    upstream: SocketAddr,
    sender: IpAddr,
    at: Instant,
}

impl Echoes {
    /// Whether the name is one of our probes. If so, its sender is noted.
    pub fn catch_probe(&self, name: &Name, sender: IpAddr) -> bool {
        let probes = lock(&self.probes);
        let first = name.iter().next();
        let Some(&(_, upstream)) = probes.labels.iter().find(|(label, _)| first == Some(label.as_bytes())) else {
            return false;
        };
        self.proofs.send_modify(|proofs| {
            if proofs.iter().all(|proof| proof.upstream != upstream) {
                warn!(
                    %upstream, %sender,
                    "DNS forwarding loop: the upstream sends outside names back to cluster DNS; have it send only the \
                     cluster domain here, or set --resolv-conf to a file with other servers"
                );
            }
            proofs.retain(|proof| proof.upstream != upstream);
            proofs.push(Proof { upstream, sender, at: Instant::now() });
        });
        true
    }

    /// Completes once `sender`, which repeated `question`, is known to echo. That may be never.
    pub async fn prove(&self, question: &Question, sender: IpAddr, upstreams: &[SocketAddr]) {
        let mut proofs = self.proofs.subscribe();
        let proven = |proofs: &Vec<Proof>| proofs.iter().any(|p| p.sender == sender && p.at.elapsed() < PROOF_LIFETIME);
        if proven(&proofs.borrow()) {
            return;
        }
        sleep(GRACE).await;
        for (upstream, name) in self.plan_probes(&question.name, upstreams) {
            if let Err(error) = exchange::send_only(upstream, &Question { name, ..question.clone() }).await {
                debug!(%upstream, %error, "cannot probe a DNS upstream for a loop");
            }
        }
        // The channel cannot close while `self` is borrowed.
        let _ = proofs.wait_for(proven).await;
    }

    fn plan_probes(&self, name: &Name, upstreams: &[SocketAddr]) -> Vec<(SocketAddr, Name)> {
        let mut probes = lock(&self.probes);
        if probes.sent.is_some_and(|sent| sent.elapsed() < PROBE_INTERVAL) {
            return Vec::new();
        }
        let draw = |upstream: &SocketAddr| Some((hex::encode(exchange::random::<12>().ok()?), *upstream));
        *probes = Probes { sent: Some(Instant::now()), labels: upstreams.iter().filter_map(draw).collect() };
        // A name too long for another label gives up its first labels.
        let under = |label: &str| {
            (0..=name.iter().len())
                .find_map(|skip| Name::from_labels([label.as_bytes()].into_iter().chain(name.iter().skip(skip))).ok())
        };
        probes.labels.iter().filter_map(|(label, upstream)| Some((*upstream, under(label)?))).collect()
    }
}
