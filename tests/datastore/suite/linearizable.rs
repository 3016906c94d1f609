//! Three servers on one database, while they are killed and their commits are cut.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::client::{Client, revision};
use crate::history::{Action, Call, Change, check};
use crate::programs::{Database, Kind, Server, own_address};
use crate::relay::{MARK, Relay};
use crate::{eventually, on_each, setting};

const CALLERS: usize = 9;
const WRITES_BETWEEN_KILLS: i64 = 150;

async fn call_until(stop: CancellationToken, servers: Vec<Client>, clock: Arc<AtomicU64>) -> Vec<Call> {
    let (mut calls, mut known) = (Vec::new(), [0; 4]);
    while !stop.is_cancelled() {
        let (server, slot) = (&servers[fastrand::usize(..servers.len())], fastrand::usize(..known.len()));
        let (key, began) = (format!("key-{slot}"), clock.fetch_add(1, Ordering::SeqCst));
        let (action, header) = if fastrand::bool() {
            let answer = server.get(&key).await.ok();
            known[slot] = answer.iter().flat_map(|answer| &answer.kvs).next().map_or(0, |kv| kv.mod_revision);
            (Action::Read { saw: known[slot] }, answer.map(|answer| answer.header))
        } else {
            let (expected, value) = (known[slot], format!("{MARK}{began}"));
            let answer = server.put_if(&key, expected, value.clone()).await.ok();
            let stored = answer.as_ref().is_some_and(|answer| answer.succeeded);
            known[slot] = answer.iter().find(|_| stored).map_or(expected, |answer| revision(answer.header));
            (Action::Write { expected, value, stored }, answer.map(|answer| answer.header))
        };
        calls.push(Call {
            key,
            action,
            began,
            ended: clock.fetch_add(1, Ordering::SeqCst),
            revision: header.map(revision),
        });
        if header.is_none() {
            // A dead server refuses at once, and its callers would take the machine.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    calls
}

/// Resumes after each break, as etcd's client does.
async fn watch_for_ever(server: Client, log: Arc<Mutex<Vec<Change>>>) {
    loop {
        let next = log.lock().unwrap().last().map_or(2, |last| last.revision + 1);
        let mut responses = eventually("a watch", async || server.watch_all(next).await.ok()).await;
        while let Ok(Some(response)) = responses.message().await {
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let changes = response.events.into_iter().filter_map(|event| event.kv);
            log.lock().unwrap().extend(changes.map(|kv| Change {
                revision: kv.mod_revision,
                key: text(&kv.key),
                value: text(&kv.value),
            }));
        }
    }
}

async fn histories_are_linearizable_and_watches_are_whole(kind: Kind) {
    let database = Database::create(kind).await;
    let relay = Relay::start(database.address).await;
    // The relay has to read the statements.
    let dsn =
        database.dsn_at(relay.address, "a") + if kind == Kind::Postgres { "?sslmode=disable" } else { "?tls=false" };
    // All three at once, on a database that does not exist yet.
    let launched = [(); 3].map(|()| Server::launch(&dsn, own_address(12379), ""));
    let mut servers = futures::future::join_all(launched.map(Server::ready)).await;
    let clients: Vec<Client> = servers.iter().map(Server::client).collect();

    let (stop, clock, logs) = (CancellationToken::new(), Arc::<AtomicU64>::default(), [(); 3].map(|()| Arc::default()));
    let _watches: JoinSet<()> =
        clients.iter().zip(&logs).map(|(client, log)| watch_for_ever(client.clone(), Arc::clone(log))).collect();
    let callers: JoinSet<_> =
        (0..CALLERS).map(|_| call_until(stop.clone(), clients.clone(), Arc::clone(&clock))).collect();
    let reaches = async |log: &Mutex<Vec<Change>>, revision: i64| {
        eventually("the watch to advance", async || {
            log.lock().unwrap().last().filter(|last| last.revision >= revision).map(drop)
        })
        .await;
    };
    relay.damage.one_in.store(25, Ordering::Relaxed);
    let kills = setting("CORACLE_TEST_ROUNDS", 6);
    for round in 1..=kills.cast_signed() {
        reaches(&logs[0], round * WRITES_BETWEEN_KILLS).await;
        let restarted = servers.remove(0).restart(&dsn).await;
        servers.push(restarted);
    }
    stop.cancel();
    let mut calls = callers.join_all().await.concat();
    relay.damage.one_in.store(0, Ordering::Relaxed);

    // No statement that is still under way can succeed after this write.
    let (value, began) = ("the end".to_owned(), clock.fetch_add(2, Ordering::SeqCst));
    let last = revision(servers[0].client().put_if("end", 0, value.clone()).await.unwrap().header);
    calls.push(Call {
        key: "end".into(),
        action: Action::Write { expected: 0, value, stored: true },
        began,
        ended: began + 1,
        revision: Some(last),
    });
    for log in &logs {
        reaches(log, last).await;
    }
    check(&calls, &logs.map(|log| log.lock().unwrap().clone())).unwrap();
    let (cuts, failed) =
        (relay.damage.done.load(Ordering::Relaxed), calls.iter().filter(|call| call.revision.is_none()).count());
    println!("{} calls, {failed} of them failed, {last} revisions, {kills} kills, {cuts} cut commits", calls.len());
    assert!(cuts >= kills, "too few commits were cut");
}
on_each!(histories_are_linearizable_and_watches_are_whole: postgres = Postgres, mariadb = MariaDb);

async fn a_cut_commit_is_settled_and_its_caller_never_notices(kind: Kind) {
    let database = Database::create(kind).await;
    let relay = Relay::start(database.address).await;
    let server = Server::start(
        &(database.dsn_at(relay.address, "a") + if kind == Kind::Postgres { "?sslmode=disable" } else { "?tls=false" }),
    )
    .await;
    relay.damage.one_in.store(5, Ordering::Relaxed);
    let client = server.client();
    for due in 2..150 {
        assert_eq!(client.put("key", format!("{MARK}{due}")).await.unwrap(), due, "a write was lost or repeated");
    }
    assert_eq!(client.get("key").await.unwrap().kvs[0].version, 148);
    assert!(relay.damage.done.load(Ordering::Relaxed) >= 10, "too few commits were cut");
}
on_each!(a_cut_commit_is_settled_and_its_caller_never_notices: postgres = Postgres, mariadb = MariaDb);
