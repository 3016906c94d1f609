//! Updates each second, and the bytes that each sends to the disk.

use std::time::{Duration, Instant};

use bytes::Bytes;
use coracle_datastore_tests::programs::{Database, Kind, Server};
use tokio::task::JoinSet;

use crate::contender::{Contender, Field};
use crate::report::{Better, Figures, quantile, row};
use crate::wire::{Wire, pod_key};

const ROUNDS: usize = 5;
const KEYS: usize = 512;

#[derive(Clone, Copy)]
struct Load {
    clients: usize,
    connections: usize,
}

/// The API server has one connection for each kind of object, and few kinds are busy.
const MANY: Load = Load { clients: 64, connections: 8 };
const ONE: Load = Load { clients: 1, connections: 1 };
const APART: Load = Load { clients: 64, connections: 64 };

struct Run {
    who: Contender,
    server: Server,
    /// Each key with the revision of its last write.
    keys: Vec<(Bytes, i64)>,
    rates: Vec<f64>,
    updates: u32,
    bytes: u64,
}

impl Run {
    /// Each client updates keys of its own in turn, one at a time. Gives the updates and the time that they took.
    async fn drive(&mut self, load: Load, length: Duration) -> (u32, Duration) {
        let wires = futures::future::join_all((0..load.connections).map(|_| Wire::connect(self.server.address))).await;
        let (began, mut clients) = (Instant::now(), JoinSet::new());
        for (keys, wire) in self.keys.chunks(KEYS / load.clients).zip(wires.iter().cycle()) {
            let (mut keys, wire) = (keys.to_vec(), wire.clone());
            clients.spawn(async move {
                let mut updates = 0;
                while began.elapsed() < length {
                    let at = updates as usize % keys.len();
                    keys[at].1 = wire.write(&keys[at].0, keys[at].1).await;
                    updates += 1;
                }
                (keys, updates)
            });
        }
        let (keys, updates): (Vec<_>, Vec<u32>) = clients.join_all().await.into_iter().unzip();
        self.keys = keys.concat();
        (updates.iter().sum(), began.elapsed())
    }

    async fn round(&mut self, load: Load, length: Duration) {
        let before = self.server.process.bytes_written();
        let (updates, time) = self.drive(load, length).await;
        // What one contender left unsynced must not slow the next.
        nix::unistd::sync();
        self.rates.push(f64::from(updates) / time.as_secs_f64());
        self.updates += updates;
        self.bytes += self.server.process.bytes_written() - before;
    }
}

/// The contenders take turns, so that a change in the machine's speed hits all. Gives rates, and bytes per update.
async fn measure(field: &Field, kind: Kind, wanted: &[Contender], load: Load, length: Duration) -> [Figures; 2] {
    let (database, mut runs) = (Database::create(kind).await, Vec::new());
    for who in field.present(wanted) {
        let (server, _) = field.start(who, &database).await;
        let (wire, mut keys) = (Wire::connect(server.address).await, Vec::new());
        for key in (0..KEYS).map(pod_key) {
            keys.push((key.clone(), wire.write(&key, 0).await));
        }
        let mut run = Run { who, server, keys, rates: Vec::new(), updates: 0, bytes: 0 };
        run.drive(load, length / 4).await;
        runs.push(run);
    }
    for _ in 0..ROUNDS {
        for run in &mut runs {
            run.round(load, length).await;
        }
    }
    [
        runs.iter().map(|run| (run.who, quantile(run.rates.clone(), 50))).collect(),
        runs.iter().map(|run| (run.who, run.bytes as f64 / f64::from(run.updates))).collect(),
    ]
}

pub async fn on_files(field: &Field, length: Duration) {
    for (load, name) in [(MANY, "64 clients"), (ONE, "1 client")] {
        let [rates, bytes] = measure(field, Kind::Sqlite, &Contender::ALL, load, length).await;
        row(&format!("Writes/s, {name}"), Better::More, &rates);
        row(&format!("Bytes written per update, {name}"), Better::Less, &bytes);
    }
    let [rates, _] = measure(field, Kind::Sqlite, &Contender::ALL[..2], APART, length).await;
    row("Writes/s, 64 clients with a connection each", Better::More, &rates);
}

pub async fn on_postgres(field: &Field, length: Duration) {
    let [rates, _] = measure(field, Kind::Postgres, &[Contender::Coracle, Contender::Kine], MANY, length).await;
    row("Writes/s on PostgreSQL, 64 clients", Better::More, &rates);
}
