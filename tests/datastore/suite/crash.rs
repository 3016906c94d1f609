//! SIGKILL under write load, with compaction going on.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::client::{Client, revision};
use crate::programs::{Database, Kind, Server};
use crate::{eventually, on_each, setting};

const WRITERS: usize = 16;

fn value(count: i64) -> String {
    format!("{count:01024}")
}

/// Counts up in one key until the server dies. Gives the last count that was acknowledged, and its revision.
async fn count_up(client: &Client, key: usize, mut known: (i64, i64), writes: &AtomicU64) -> (i64, i64) {
    while let Ok(answer) = client.put_if(&key.to_string(), known.1, value(known.0 + 1)).await {
        assert!(answer.succeeded, "key {key} is no longer at revision {}", known.1);
        known = (known.0 + 1, revision(answer.header));
        if writes.fetch_add(1, Ordering::Relaxed).is_multiple_of(50) {
            let _ = client.compact(known.1).await;
        }
    }
    known
}

async fn no_acknowledged_write_is_lost_to_sigkill(kind: Kind) {
    let (database, rounds) = (Database::create(kind).await, setting("CORACLE_TEST_ROUNDS", 5));
    let mut server = Server::start(&database.dsn("a")).await;
    let (mut known, writes) = (vec![(0, 0); WRITERS], AtomicU64::default());
    for round in 0..rounds {
        let (client, goal) = (server.client(), writes.load(Ordering::Relaxed) + fastrand::u64(20..400));
        let load = futures::future::join_all(
            known.iter().enumerate().map(|(key, &known)| count_up(&client, key, known, &writes)),
        );
        let kill = async {
            eventually("some writes", async || (writes.load(Ordering::Relaxed) >= goal).then_some(())).await;
            drop(server);
        };
        known = tokio::join!(load, kill).0;

        server = Server::start(&database.dsn("a")).await;
        let client = server.client();
        // A commit of the dead server may still be under way in the database. None can follow this one.
        client.put("round", round.to_string()).await.unwrap();
        for (key, known) in known.iter_mut().enumerate() {
            let found = client.get(&key.to_string()).await.unwrap().kvs.pop();
            let now = found.as_ref().map_or((0, 0), |kv| (kv.version, kv.mod_revision));
            // One more write may have been stored and not yet acknowledged.
            assert!(
                now == *known || now.0 == known.0 + 1,
                "round {round}: key {key} was at {known:?}, and is at {now:?}"
            );
            assert!(found.is_none_or(|kv| kv.value == value(now.0)), "round {round}: key {key} has the wrong value");
            *known = now;
        }
    }
    println!("{rounds} kills, {} acknowledged writes", writes.into_inner());
}
on_each!(no_acknowledged_write_is_lost_to_sigkill: sqlite = Sqlite, postgres = Postgres, mariadb = MariaDb);
