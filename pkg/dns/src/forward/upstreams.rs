//! Gets an answer from whichever upstream has one.

use std::{collections::VecDeque, net::SocketAddr, sync::Mutex, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::{
    Question,
    exchange::{Received, exchange, is_conclusive},
};
use crate::lock;

const MAX_ATTEMPTS: usize = 3;
/// The silence after which the next attempt starts. The earlier ones keep listening.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a silent or unreachable upstream is asked last.
const DEMOTION: Duration = Duration::from_secs(30);

pub struct Upstreams {
    pub addresses: Vec<SocketAddr>,
    demoted_until: Mutex<Vec<Option<Instant>>>,
}

impl Upstreams {
    pub fn new(addresses: Vec<SocketAddr>) -> Self {
        Self { demoted_until: Mutex::new(vec![None; addresses.len()]), addresses }
    }

    /// Returns the first conclusive reply, or `None` once every attempt has failed. The caller sets the deadline.
    pub async fn ask(&self, question: &Question) -> Option<Received> {
        let mut plan = plan_attempts(&lock(&self.demoted_until), Instant::now());
        let mut attempts = FuturesUnordered::new();
        loop {
            let latest = plan.pop_front();
            if let Some(index) = latest {
                attempts.push(async move { (index, exchange(self.addresses[index], question).await) });
            }
            let (index, outcome) = tokio::select! {
                finished = attempts.next() => finished?,
                Some(silent) = async { sleep(PATIENCE).await; latest } => {
                    self.demote(silent);
                    continue;
                }
            };
            let upstream = self.addresses[index];
            match outcome {
                Ok(received) if is_conclusive(received.message.response_code) => {
                    lock(&self.demoted_until)[index] = None;
                    return Some(received);
                }
                // The server is alive, and its trouble may concern this name alone.
                Ok(received) => debug!(%upstream, code = %received.message.response_code, "DNS upstream has no answer"),
                Err(error) => {
                    debug!(%upstream, %error, "DNS upstream failed");
                    self.demote(index);
                }
            }
            // Only silence is worth asking again: it may be a lost packet.
            plan.retain(|planned| *planned != index);
        }
    }

    fn demote(&self, index: usize) {
        lock(&self.demoted_until)[index] = Some(Instant::now() + DEMOTION);
    }
}

/// The upstreams in the file's order with the demoted ones last, repeated to fill the attempts.
fn plan_attempts(demoted_until: &[Option<Instant>], now: Instant) -> VecDeque<usize> {
    let mut order: Vec<usize> = (0..demoted_until.len()).collect();
    order.sort_by_key(|index| demoted_until[*index].is_some_and(|until| now < until));
    order.into_iter().cycle().take(MAX_ATTEMPTS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_demoted_upstream_goes_last_until_its_time_is_up() {
        let now = Instant::now();
        let demoted = [Some(now + DEMOTION), None];
        assert_eq!(plan_attempts(&demoted, now), [1, 0, 1]);
        assert_eq!(plan_attempts(&demoted, now + DEMOTION), [0, 1, 0]);
        assert!(plan_attempts(&[], now).is_empty());
    }
}
