//! Keeps in touch with every server: asks each whether it is well and which others there are, and holds a tunnel to it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coracle_pki::{Holder, Trust};
use coracle_tunnel::{Backends, Dial, Pool};
use http::Request;
use rustls::ClientConfig;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use crate::remote::Connection;
use crate::{Error, Problem, Remote, protocol};

/// With a choice of servers, one that fails is given up within the sum of these.
const BRISK: Duration = Duration::from_secs(1);
const ANSWER_DEADLINE: Duration = Duration::from_secs(2);
const TUNNEL_PAUSE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
const MAX_SERVERS: usize = 64;

/// A server's address, and the servers that it knows of or why it is not well.
type Report = (String, Result<Vec<String>, Problem>);

#[derive(Clone)]
pub struct Tunnels {
    /// What the servers may reach through them.
    pub dial: Dial,
    pub node_password: String,
}

pub struct Links {
    tls: Arc<ClientConfig>,
    tunnels: Option<Tunnels>,
    /// A server needs no link to itself.
    own_address: Option<String>,
    pool: Pool,
    learned: watch::Sender<Vec<String>>,
}

/// The servers to keep links to. One that is well stays even if a neighbour has not heard of it yet.
fn plan_links(health: &BTreeMap<String, bool>, known: impl Iterator<Item = String>) -> BTreeSet<String> {
    known
        .chain(health.iter().filter(|(_, is_well)| **is_well).map(|(address, _)| address.clone()))
        .take(MAX_SERVERS)
        .collect()
}

impl Links {
    pub fn new(
        server_ca: &str,
        holder: &Holder,
        tunnels: Option<Tunnels>,
        own_address: Option<String>,
    ) -> Result<Self, Error> {
        let tls = Trust::pem(server_ca).client_config_for(holder)?;
        Ok(Self { tls, tunnels, own_address, pool: Pool::default(), learned: watch::Sender::default() })
    }

    pub fn backends(&self) -> Backends {
        self.pool.backends()
    }

    /// Starts from the servers that were `remembered`, and gives the list as it changes.
    pub fn recall(&self, remembered: Vec<String>) -> watch::Receiver<Vec<String>> {
        self.learned.send_replace(remembered);
        self.learned.subscribe()
    }

    /// `seeds` are tried whether or not a server lists them. Runs until it is dropped.
    pub async fn run(mut self, mut seeds: watch::Receiver<Vec<String>>) -> Infallible {
        let (reporter, mut reports) = mpsc::channel::<Report>(MAX_SERVERS);
        let (mut tasks, mut health, mut failing) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
        loop {
            let known = [seeds.borrow_and_update().clone(), self.learned.borrow().clone()].concat();
            let wanted =
                plan_links(&health, known.into_iter().filter(|address| Some(address) != self.own_address.as_ref()));
            tasks.retain(|address, _| wanted.contains(address));
            health.retain(|address, _| wanted.contains(address));
            failing.retain(|address| wanted.contains(address));
            for address in wanted {
                health.entry(address.clone()).or_insert(false);
                tasks.entry(address.clone()).or_insert_with(|| self.link(address, reporter.clone()));
            }
            self.pool.update(&health);

            let (address, outcome) = tokio::select! {
                Ok(()) = seeds.changed() => continue,
                Some(report) = reports.recv() => report,
            };
            let Some(is_well) = health.get_mut(&address) else { continue };
            *is_well = outcome.is_ok();
            match outcome {
                Ok(servers) => {
                    if failing.remove(&address) {
                        info!(address, "a server answers again");
                    }
                    self.learned
                        .send_if_modified(|known| !servers.is_empty() && std::mem::replace(known, servers) != *known);
                }
                Err(problem) if failing.insert(address.clone()) => warn!(address, "a server is not usable: {problem}"),
                Err(_) => {}
            }
        }
    }

    fn link(&self, address: String, reporter: mpsc::Sender<Report>) -> AbortOnDropHandle<()> {
        let (remote, tunnels) = (Remote::new(address.clone(), self.tls.clone()), self.tunnels.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::join!(check(&remote, address, reporter), tunnel(&remote, tunnels));
        }))
    }
}

async fn check(remote: &Remote, address: String, reporter: mpsc::Sender<Report>) {
    let (mut kept, mut was_alone) = (None::<Connection>, false);
    loop {
        let is_reused = kept.is_some();
        let ask = async {
            let mut connection = if let Some(kept) = kept.take() { kept } else { remote.connect().await? };
            // With one server there is nothing to decide, only newcomers to hear of.
            let (path, held) =
                if was_alone { (protocol::NEWS, protocol::NEWS_WAIT) } else { (protocol::SERVERS, Duration::ZERO) };
            let answer = timeout(held + ANSWER_DEADLINE, connection.json(Request::get(path), Bytes::new())).await;
            let answer: Result<Vec<String>, _> =
                answer.map_err(|_| Problem::Unreachable("it does not answer".to_owned()))?;
            kept = matches!(answer, Ok(_) | Err(Problem::Busy(_))).then_some(connection);
            answer
        };
        let outcome = ask.await;
        // The connection has outlived its certificate, which says nothing about the server.
        if is_reused && matches!(outcome, Err(Problem::Refused(_))) {
            continue;
        }
        was_alone = outcome.as_ref().is_ok_and(|servers| servers.len() == 1);
        if reporter.send((address.clone(), outcome)).await.is_err() {
            return;
        }
        sleep(BRISK).await;
    }
}

async fn tunnel(remote: &Remote, tunnels: Option<Tunnels>) {
    let (Some(Tunnels { dial, node_password }), mut pause) = (tunnels, Duration::ZERO) else { return };
    loop {
        let began = Instant::now();
        match remote.open_tunnel(&node_password).await {
            Ok(stream) => {
                let outcome = coracle_tunnel::serve_tunnel(stream, dial.clone()).await;
                debug!(error = ?outcome.err(), "a tunnel ended");
            }
            Err(problem) => debug!(%problem, "cannot open a tunnel"),
        }
        pause = if began.elapsed() > 4 * TUNNEL_PAUSE.1 {
            TUNNEL_PAUSE.0
        } else {
            (2 * pause).clamp(TUNNEL_PAUSE.0, TUNNEL_PAUSE.1)
        };
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_forgotten_only_when_it_is_neither_listed_nor_well() {
        let health =
            [("gone", false), ("listed", false), ("unlisted", true)].map(|(name, is_well)| (name.to_owned(), is_well));
        let wanted = plan_links(&health.into(), ["listed", "new"].map(str::to_owned).into_iter());
        assert_eq!(Vec::from_iter(wanted), ["listed", "new", "unlisted"]);
    }
}
