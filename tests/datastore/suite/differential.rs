//! The same random requests go to real etcd and to Coracle, and every answer and event must be equal.
//!
//! A shared database gets two servers, and each request goes to either, so one must always see the other's writes.

use std::fmt::Debug;

use prost::Message;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use crate::client::{Client, revision};
use crate::mvccpb::Event;
use crate::programs::{Database, Kind, Server};
use crate::random::Dice;
use crate::{PATIENCE, on_each, pb, setting};

/// Inside every watched range, and written only at the end.
const LAST_KEY: &str = "b-last";
/// A compaction stays this far behind, and waits for the watches, since how far a watch lags is a matter of timing.
const KEPT_REVISIONS: i64 = 4;

/// Blanks what names the member and its Raft term.
fn anonymous(answer: &impl Debug) -> String {
    let text = format!("{answer:?}");
    let is_identity =
        |field: &&str| ["cluster_id: ", "member_id: ", "raft_term: "].iter().any(|name| field.contains(name));
    text.split([',', '{', '}']).filter(|field| !is_identity(field)).collect()
}

struct Pair {
    etcd: Client,
    ours: Vec<Client>,
    dice: Dice,
    refusals: u64,
}

impl Pair {
    async fn compare_merged<Q, A>(&mut self, method: &str, request: Q, merge: fn(Vec<A>) -> A) -> Option<A>
    where
        Q: Message + Clone + Debug + 'static,
        A: Message + Default + Debug + 'static,
    {
        let ours = &self.ours[usize::from(self.dice.one_in(2)) % self.ours.len()];
        let (expected, found) = tokio::join!(self.etcd.all(method, request.clone()), ours.all(method, request.clone()));
        let [expected, found] = [expected, found]
            .map(|answer| answer.map(merge).map_err(|status| (status.code(), status.message().to_owned())));
        assert_eq!(anonymous(&found), anonymous(&expected), "Coracle (left) differs from etcd on {method} {request:?}");
        self.refusals += u64::from(expected.is_err());
        expected.ok()
    }

    async fn compare<Q: Message + Clone + Debug + 'static, A: Message + Default + Debug + 'static>(
        &mut self,
        method: &str,
        request: Q,
    ) -> Option<A> {
        self.compare_merged(method, request, |mut answers| answers.remove(0)).await
    }

    async fn step(&mut self) {
        let (choice, id) = (self.dice.below(40), self.dice.lease());
        let (mut range, put, delete, txn) =
            (self.dice.range(), self.dice.put(true), self.dice.delete(), self.dice.txn(0));
        let header = match choice {
            0..=8 => self.compare("KV/Range", range).await.and_then(|answer: pb::RangeResponse| answer.header),
            9..=16 => self.compare("KV/Put", put).await.and_then(|answer: pb::PutResponse| answer.header),
            17 | 18 => {
                self.compare("KV/DeleteRange", delete).await.and_then(|answer: pb::DeleteRangeResponse| answer.header)
            }
            19 | 20 => {
                let grant = pb::LeaseGrantRequest { id, ttl: 9999 };
                self.compare("Lease/LeaseGrant", grant).await.and_then(|answer: pb::LeaseGrantResponse| answer.header)
            }
            21 => self
                .compare("Lease/LeaseRevoke", pb::LeaseRevokeRequest { id })
                .await
                .and_then(|answer: pb::LeaseRevokeResponse| answer.header),
            22 => {
                let renew = pb::LeaseKeepAliveRequest { id };
                self.compare("Lease/LeaseKeepAlive", renew)
                    .await
                    .and_then(|answer: pb::LeaseKeepAliveResponse| answer.header)
            }
            23 => {
                // etcd lists a lease's keys in no order, and the time left is a matter of timing.
                let settle = |mut answers: Vec<pb::LeaseTimeToLiveResponse>| {
                    answers[0].keys.sort();
                    pb::LeaseTimeToLiveResponse { ttl: answers[0].ttl.signum(), ..answers.remove(0) }
                };
                let ask = pb::LeaseTimeToLiveRequest { id, keys: true };
                self.compare_merged("Lease/LeaseTimeToLive", ask, settle).await.and_then(|answer| answer.header)
            }
            24..=26 => {
                // etcd applies a sort target without an order to each chunk, so the result depends on its batching.
                range.sort_target *= range.sort_order.signum();
                self.compare_merged("KV/RangeStream", range, join_chunks)
                    .await
                    .and_then(|answer| answer.range_response?.header)
            }
            _ => self.compare("KV/Txn", txn).await.and_then(|answer: pb::TxnResponse| answer.header),
        };
        self.dice.revision = header.map_or(self.dice.revision, |header| header.revision);
    }
}

fn join_chunks(chunks: Vec<pb::RangeStreamResponse>) -> pb::RangeStreamResponse {
    let mut chunks: Vec<pb::RangeResponse> = chunks.into_iter().filter_map(|chunk| chunk.range_response).collect();
    let kvs = chunks.iter().flat_map(|chunk| chunk.kvs.clone()).collect();
    pb::RangeStreamResponse { range_response: chunks.pop().map(|last| pb::RangeResponse { kvs, ..last }) }
}

fn watches() -> [pb::WatchCreateRequest; 3] {
    use pb::watch_create_request::FilterType;
    let watch = |key: &'static [u8], end: &'static [u8]| pb::WatchCreateRequest {
        key: key.into(),
        range_end: end.into(),
        ..Default::default()
    };
    [
        pb::WatchCreateRequest { prev_kv: true, ..watch(b"\0", b"\0") },
        pb::WatchCreateRequest { filters: vec![FilterType::Nodelete.into()], fragment: true, ..watch(b"a\0", b"d") },
        pb::WatchCreateRequest { filters: vec![FilterType::Noput.into()], prev_kv: true, ..watch(b"b", b"\0") },
    ]
}

/// The events before the deletion of [`LAST_KEY`], or before its put for a watch that is told of puts.
fn collect(mut responses: Streaming<pb::WatchResponse>) -> AbortOnDropHandle<Vec<Event>> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut events = Vec::new();
        loop {
            let response = responses.message().await.unwrap().unwrap();
            assert!(!response.canceled, "{response:?}");
            for event in response.events {
                if event.kv.as_ref().is_some_and(|kv| kv.key == LAST_KEY) {
                    return events;
                }
                events.push(event);
            }
        }
    }))
}

async fn every_answer_and_event_equals_etcds(kind: Kind) {
    let (seed, requests) = (setting("CORACLE_TEST_SEED", 1), setting("CORACLE_TEST_REQUESTS", 4000));
    let (database, etcd) = (Database::create(kind).await, Server::etcd().await);
    let mut servers = vec![Server::start(&database.dsn("a")).await];
    if kind != Kind::Sqlite {
        servers.push(Server::start(&database.dsn("a")).await);
    }
    let mut pair = Pair {
        etcd: etcd.client(),
        ours: servers.iter().map(Server::client).collect(),
        dice: Dice::new(seed),
        refusals: 0,
    };
    let mut events = 0;
    for round in 0..requests / 100 {
        let mut watchers = Vec::new();
        for (watch, ours) in watches().into_iter().zip(pair.ours.iter().cycle()) {
            watchers.push([
                collect(ours.watch(watch.clone()).await.unwrap()),
                collect(pair.etcd.watch(watch).await.unwrap()),
            ]);
        }
        for _ in 0..100 {
            pair.step().await;
        }
        pair.compare::<_, pb::PutResponse>("KV/Put", pb::PutRequest { key: LAST_KEY.into(), ..Default::default() })
            .await;
        let delete = pb::DeleteRangeRequest { key: LAST_KEY.into(), ..Default::default() };
        pair.dice.revision =
            revision(pair.compare::<_, pb::DeleteRangeResponse>("KV/DeleteRange", delete).await.unwrap().header);
        for [found, expected] in watchers {
            let (found, expected) =
                tokio::time::timeout(PATIENCE, async { tokio::try_join!(found, expected) }).await.unwrap().unwrap();
            assert_eq!(found, expected, "the events differ in round {round} of seed {seed}");
            events += expected.len() as u64;
        }
        for _ in 0..2 {
            let to = pair.dice.revision + 2 - i64::from(pair.dice.below(3)) * KEPT_REVISIONS;
            let compact = pb::CompactionRequest { revision: to, physical: pair.dice.one_in(2) };
            pair.compare::<_, pb::CompactionResponse>("KV/Compact", compact).await;
        }
        // What follows then rests on the stored log alone.
        if round % 10 == 9 {
            let restarted = servers.remove(0).restart(&database.dsn("a")).await;
            servers.push(restarted);
            pair.ours = servers.iter().map(Server::client).collect();
        }
    }
    println!(
        "seed {seed}: {requests} requests, {} of them refused, {events} events, revision {}",
        pair.refusals, pair.dice.revision
    );
    assert!(
        events > requests / 4 && (requests / 20..requests / 2).contains(&pair.refusals),
        "the requests have lost their variety"
    );
}
on_each!(every_answer_and_event_equals_etcds: sqlite = Sqlite, postgres = Postgres, mariadb = MariaDb);
