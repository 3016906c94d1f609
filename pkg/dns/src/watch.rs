//! Follows one kind of object in the API server, into its table.

use std::{
    convert::Infallible,
    fmt::Debug,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};
use tracing::{Dispatch, debug, info, instrument::WithSubscriber, subscriber::NoSubscriber, warn};

use crate::{
    lock,
    zone::{Cluster, Entry, Table},
};

/// Whole objects exist in memory only one page at a time.
const PAGE_SIZE: u32 = 50;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(4);
/// An attempt that lasted this long was a success, so the next failure starts the back-off afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(300);

/// Keeps the table up to date for ever. Through any failure it holds the last complete state.
///
/// Every failure leads to a new list rather than a resumed watch: the API server may have come back from a backup,
/// where our resource version means nothing.
pub async fn follow<E: Entry>(
    client: kube::Client,
    cluster: Arc<Mutex<Cluster>>,
    table: fn(&mut Cluster) -> &mut Option<Table<E>>,
) -> Infallible
where
    E::Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let kind = &*E::Object::kind(&());
    // The client library logs every failed request as an error, which an outage would turn into a flood.
    let silence = Dispatch::new(NoSubscriber::new());
    let mut retry = FIRST_RETRY;
    let mut last_warning: Option<Instant> = None;
    let mut recovery_unreported = false;
    loop {
        let started = Instant::now();
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        let mut events = watcher::watcher(Api::<E::Object>::all(client.clone()), config).boxed();
        let mut listing = None;
        let error = loop {
            let next = events.next().with_subscriber(silence.clone());
            let event = if listing.is_some() { timeout(PAGE_TIMEOUT, next).await } else { Ok(next.await) };
            match event {
                Ok(Some(Ok(event))) => {
                    if matches!(event, Event::InitDone) && std::mem::take(&mut recovery_unreported) {
                        info!(kind, "cluster DNS is up to date");
                    }
                    apply(event, &mut listing, table(&mut lock(&cluster)));
                }
                // The server no longer has the history to resume from. That is routine.
                Ok(Some(Err(watcher::Error::WatchError(status)))) if status.code == 410 => break None,
                Ok(Some(Err(error))) => break Some(error.to_string()),
                Ok(None) => break None,
                Err(_) => break Some("the list timed out".to_owned()),
            }
        };
        drop((events, listing));

        if started.elapsed() >= STABLE_AFTER {
            retry = FIRST_RETRY;
        }
        if let Some(error) = error {
            if last_warning.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                warn!(kind, error, "cluster DNS cannot follow the API server; answering from the last known state");
                last_warning = Some(Instant::now());
                recovery_unreported = true;
            } else {
                debug!(kind, error, "cluster DNS still cannot follow the API server");
            }
        }
        sleep(retry.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        retry = LAST_RETRY.min(retry * 2);
    }
}

/// A list is collected on the side, and replaces the live table only once it is whole.
fn apply<E: Entry>(event: Event<E::Object>, listing: &mut Option<Table<E>>, live: &mut Option<Table<E>>) {
    match (event, listing.as_mut(), live.as_mut()) {
        (Event::Init, ..) => *listing = Some(Table::default()),
        (Event::InitDone, ..) => *live = listing.take(),
        (Event::InitApply(object), Some(table), _) | (Event::Apply(object), _, Some(table)) => table.insert(&object),
        (Event::Delete(object), _, Some(table)) => table.remove(&object),
        _ => {}
    }
}

#[cfg(test)]
mod tests;
