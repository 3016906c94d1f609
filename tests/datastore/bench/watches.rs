//! The time from sending a write until a watcher has its event.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use coracle_datastore_tests::programs::{Database, Kind, Server};
use coracle_datastore_tests::{PATIENCE, pb};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::contender::{Contender, Field};
use crate::report::{Better, quantile, row};
use crate::wire::{PODS, Wire, pod_key};

const WATCHERS: usize = 1000;
const CONNECTIONS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Interest {
    /// Each write goes to one watcher.
    OwnKey,
    /// Each write goes to every watcher.
    AllKeys,
}

/// The 99th percentile over all deliveries, in milliseconds.
async fn measure(written: &Server, watched: &Server, interest: Interest) -> f64 {
    // The pace leaves the slowest contender idle between writes.
    let (writes, each_gets, pause) = match interest {
        Interest::OwnKey => (2 * WATCHERS, 2, Duration::from_millis(5)),
        Interest::AllKeys => (200, 200, Duration::from_millis(100)),
    };
    let (wire, mut keys) = (Wire::connect(written.address).await, Vec::new());
    for key in (0..WATCHERS).map(pod_key) {
        keys.push((key.clone(), wire.write(&key, 0).await));
    }
    let clients = [(); CONNECTIONS].map(|()| watched.client());
    let (start_revision, mut watchers) = (keys[WATCHERS - 1].1 + 1, JoinSet::new());
    for ((key, _), client) in keys.iter().zip(clients.iter().cycle()) {
        let (key, range_end) =
            if interest == Interest::OwnKey { (key.clone(), "".into()) } else { (PODS.0.into(), PODS.1.into()) };
        let create = pb::WatchCreateRequest { key, range_end, start_revision, prev_kv: true, ..Default::default() };
        let mut responses = client.watch(create).await.unwrap();
        watchers.spawn(async move {
            let mut arrivals = Vec::with_capacity(each_gets);
            while arrivals.len() < each_gets {
                let (events, now) = (responses.message().await.unwrap().unwrap().events, Instant::now());
                arrivals.extend(events.into_iter().map(|event| (event.kv.unwrap().mod_revision, now)));
            }
            arrivals
        });
    }

    let (mut sent, mut pace) = (HashMap::new(), interval(pause));
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for turn in 0..writes {
        pace.tick().await;
        let ((key, known), began) = (&mut keys[turn % WATCHERS], Instant::now());
        *known = wire.write(key, *known).await;
        sent.insert(*known, began);
    }
    let arrivals = timeout(PATIENCE, watchers.join_all()).await.unwrap().concat();
    quantile(arrivals.iter().map(|(revision, at)| (*at - sent[revision]).as_secs_f64() * 1e3).collect(), 99)
}

pub async fn run(field: &Field) {
    for (interest, name) in [(Interest::OwnKey, "a key each"), (Interest::AllKeys, "all on one prefix")] {
        let (database, mut figures) = (Database::create(Kind::Sqlite).await, Vec::new());
        for who in field.present(&Contender::ALL[..3]) {
            let (server, _) = field.start(who, &database).await;
            figures.push((who, measure(&server, &server, interest).await));
        }
        row(&format!("Write to event, p99 in ms, 1,000 watchers, {name}"), Better::Less, &figures);

        let (database, mut figures) = (Database::create(Kind::Postgres).await, Vec::new());
        for who in field.present(&[Contender::Coracle, Contender::Kine]) {
            let ((written, _), (watched, _)) = (field.start(who, &database).await, field.start(who, &database).await);
            figures.push((who, measure(&written, &watched, interest).await));
        }
        row("The same, between two servers on PostgreSQL", Better::Less, &figures);
    }
}
