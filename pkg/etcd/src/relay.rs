//! A server without a member reaches the others' at the same loopback port, so nothing restarts when they change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use coracle_tunnel::{Balancer, Pool};
use futures::future::join_all;
use tokio::time::sleep;

use crate::{Error, Managed, Member};

const INTERVAL: Duration = Duration::from_secs(1);

impl Managed {
    /// Runs until it is dropped. `is_well` says whether any member has a leader.
    pub async fn relay(
        self,
        balancer: Balancer,
        mut urls: Vec<String>,
        is_well: Arc<AtomicBool>,
    ) -> Result<Infallible, Error> {
        let (mut pool, mut members) = (Pool::default(), BTreeMap::<String, Member>::new());
        let serve = balancer.run(pool.backends());
        let follow = async {
            loop {
                members.retain(|url, _| urls.contains(url));
                for url in &urls {
                    if !members.contains_key(url) {
                        members.insert(url.clone(), self.root().reach(url).await?);
                    }
                }
                let health = join_all(members.values().map(Member::is_well)).await;
                pool.update(
                    &members
                        .keys()
                        .map(|url| url.trim_start_matches("https://").to_owned())
                        .zip(health.clone())
                        .collect(),
                );
                // A client keeps the certificate that it was made with.
                let mut health = health.into_iter();
                members.retain(|_, _| health.next() == Some(true));
                let healthy = members.values().next();
                is_well.store(healthy.is_some(), Ordering::Relaxed);
                if let Some(member) = healthy {
                    urls = self.remember_peers(member).await.ok().filter(|found| !found.is_empty()).unwrap_or(urls);
                }
                sleep(INTERVAL).await;
            }
        };
        tokio::select! {
            never = serve => Ok(never),
            failed = follow => failed,
        }
    }
}
