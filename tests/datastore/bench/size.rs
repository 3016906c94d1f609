//! What grows with the number of keys: a count, memory, and the start.

use std::ops::Range;
use std::time::Instant;

use coracle_datastore_tests::pb;
use coracle_datastore_tests::programs::{Database, Kind, Server};
use futures::{StreamExt, stream};
use nix::sys::signal::Signal;

use crate::contender::{Contender, Field};
use crate::report::{Better, Figures, quantile, row};
use crate::wire::{PODS, Wire, pod_key};

const SMALL: usize = 100_000;
const LARGE: usize = 1_000_000;

/// One create for each key, as the API server would send them.
async fn fill(server: &Server, numbers: Range<usize>) {
    let wire = &Wire::connect(server.address).await;
    stream::iter(numbers).for_each_concurrent(64, async |number| _ = wire.write(&pod_key(number), 0).await).await;
}

/// The median, in milliseconds.
async fn list_time(server: &Server, keys: usize) -> f64 {
    let request = pb::RangeRequest { key: PODS.0.into(), range_end: PODS.1.into(), limit: 1, ..Default::default() };
    let (wire, began, mut times) = (Wire::connect(server.address).await, Instant::now(), Vec::new());
    while times.len() < 11 || began.elapsed().as_secs() < 2 {
        let sent = Instant::now();
        let answer = wire.range(&request).await;
        times.push(sent.elapsed().as_secs_f64() * 1e3);
        assert_eq!((answer.kvs.len(), answer.count.try_into()), (1, Ok(keys)));
    }
    quantile(times, 50)
}

/// Stops the server and starts it again, three times. Gives the median start in milliseconds.
async fn restart(field: &Field, who: Contender, database: &Database, server: &mut Server) -> f64 {
    let mut times = Vec::new();
    for _ in 0..3 {
        server.process.signal(Signal::SIGTERM);
        server.process.ended().await;
        let (started, time) = field.start(who, database).await;
        *server = started;
        times.push(time.as_secs_f64() * 1e3);
    }
    quantile(times, 50)
}

async fn measure(field: &Field, wanted: &[Contender], keys: usize, name: &str) {
    let [mut lists, mut memory, mut anonymous, mut starts]: [Figures; 4] = Default::default();
    for who in field.present(wanted) {
        let database = Database::create(Kind::Sqlite).await;
        let (mut server, _) = field.start(who, &database).await;
        fill(&server, 0..keys).await;
        lists.push((who, list_time(&server, keys).await));
        memory.push((who, server.process.memory_kib("Pss:") as f64 / 1024.0));
        anonymous.push((who, server.process.memory_kib("Anonymous:") as f64 / 1024.0));
        starts.push((who, restart(field, who, &database, &mut server).await));
    }
    row(&format!("Limit-1 list with count, ms, {name} keys"), Better::Less, &lists);
    row(&format!("Memory (PSS), MiB, {name} keys"), Better::Less, &memory);
    row("Of that, anonymous", Better::Less, &anonymous);
    row(&format!("Start, ms, {name} keys"), Better::Less, &starts);
}

pub async fn run(field: &Field) {
    // None of these depends on syncing, without which kine fills sooner.
    measure(field, &[Contender::Coracle, Contender::Etcd, Contender::KineUnsynced], SMALL, "100,000").await;
    measure(field, &[Contender::Coracle], LARGE, "1,000,000").await;
}
