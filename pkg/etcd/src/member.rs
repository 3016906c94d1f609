//! Keys and values, through one member.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use coracle_workflow::Report;
use etcd_client::{
    AlarmAction, AlarmType, Client, Compare, CompareOp, DeleteOptions, GetOptions, PutOptions, ResponseHeader, Txn,
    TxnOp,
};
use tokio::time::timeout;

use crate::Error;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// For a request that moves much data on a slow disk.
pub(crate) const BULK_TIMEOUT: Duration = Duration::from_secs(300);
/// With values of the largest size, a page has 96 MiB.
const PAGE_KEYS: i64 = 64;
/// etcd's limits on one transaction, with room to spare.
const BATCH: (usize, usize) = (100, 1 << 20);

pub(crate) fn reason(error: &etcd_client::Error) -> String {
    match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(status) {
            Some(cause) => Report(cause).to_string(),
            None => status.message().to_owned(),
        },
        other => Report(other).to_string(),
    }
}

pub(crate) fn revision(header: Option<&ResponseHeader>) -> i64 {
    header.map_or(0, ResponseHeader::revision)
}

/// A key without its history. It has no `Debug`, since it may be a Secret.
#[derive(Clone, PartialEq)]
pub struct Item {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    /// The seconds that its lease had left, or zero without one.
    pub ttl: i64,
}

#[derive(serde::Serialize)]
pub struct Usage {
    pub revision: i64,
    pub size_bytes: i64,
    pub used_bytes: i64,
}

#[derive(Clone)]
pub struct Member {
    pub(crate) endpoint: String,
    pub(crate) client: Client,
}

fn end_of(prefix: &[u8]) -> Vec<u8> {
    let mut end = prefix.to_vec();
    end.last_mut().into_iter().for_each(|last| *last += 1);
    if end.is_empty() { vec![0] } else { end }
}

impl Member {
    pub(crate) async fn ask<T>(
        &self,
        step: &'static str,
        request: impl Future<Output = Result<T, etcd_client::Error>>,
    ) -> Result<T, Error> {
        self.ask_within(REQUEST_TIMEOUT, step, request).await
    }

    pub(crate) async fn ask_within<T>(
        &self,
        limit: Duration,
        step: &'static str,
        request: impl Future<Output = Result<T, etcd_client::Error>>,
    ) -> Result<T, Error> {
        let outcome = timeout(limit, request).await.map_err(|_| "no answer in time".to_owned());
        let outcome = outcome.and_then(|outcome| outcome.map_err(|error| reason(&error)));
        outcome.map_err(|reason| Error::Request { endpoint: self.endpoint.clone(), step, reason })
    }

    /// The value and the revision of its last change.
    pub async fn get(&self, key: &[u8]) -> Result<Option<(Vec<u8>, i64)>, Error> {
        let response = self.ask("read", self.client.kv_client().get(key, None)).await?;
        Ok(response.kvs().first().map(|kv| (kv.value().to_vec(), kv.mod_revision())))
    }

    /// Whether it was stored, which it is if the key was last changed at `revision`. Zero expects no such key.
    /// If this fails or is cancelled, it may have been stored.
    pub async fn put_if(&self, key: &[u8], revision: i64, value: Vec<u8>) -> Result<bool, Error> {
        let txn = Txn::new()
            .when([Compare::mod_revision(key, CompareOp::Equal, revision)])
            .and_then([TxnOp::put(key, value, None)]);
        Ok(self.ask("write", self.client.kv_client().txn(txn)).await?.succeeded())
    }

    pub async fn revision(&self) -> Result<i64, Error> {
        Ok(revision(self.ask("read", self.client.kv_client().get("health", None)).await?.header()))
    }

    /// It needs no quorum.
    pub async fn usage(&self) -> Result<Usage, Error> {
        let status = self.ask("get the status", self.client.clone().status()).await?;
        let (size_bytes, used_bytes) = (status.db_size(), status.raft_used_db_size());
        Ok(Usage { revision: revision(status.header()), size_bytes, used_bytes })
    }

    /// Such as `NOSPACE`.
    pub async fn alarms(&self) -> Result<Vec<String>, Error> {
        let mut client = self.client.clone();
        let found = self.ask("list the alarms", client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
        Ok(found.alarms().iter().map(|raised| raised.alarm().as_str_name().to_owned()).collect())
    }

    /// The next keys under `prefix` at `revision`, after the key `after`. An empty page is the end.
    pub async fn page(&self, prefix: &str, after: Option<&[u8]>, revision: i64) -> Result<Vec<Item>, Error> {
        let start = after.map_or(prefix.into(), |after| [after, &[0]].concat()).max(vec![0]);
        let options =
            GetOptions::new().with_range(end_of(prefix.as_bytes())).with_revision(revision).with_limit(PAGE_KEYS);
        let mut kv = self.client.kv_client().max_decoding_message_size(usize::MAX);
        let mut page = self.ask_within(BULK_TIMEOUT, "read", kv.get(start, Some(options))).await?;
        let (mut items, mut ttls) = (Vec::new(), HashMap::from([(0, 0)]));
        for found in page.take_kvs() {
            let ttl = match ttls.entry(found.lease()) {
                Entry::Occupied(known) => *known.get(),
                // One that has ended since still ends.
                Entry::Vacant(slot) => *slot.insert(
                    self.ask("read a lease", self.client.lease_client().time_to_live(found.lease(), None))
                        .await?
                        .ttl()
                        .max(1),
                ),
            };
            let (key, value) = found.into_key_value();
            items.push(Item { key, value, ttl });
        }
        Ok(items)
    }

    /// Stores the items, in as few commits as etcd allows. Those with the same TTL share a new lease.
    pub async fn put_all(&self, items: Vec<Item>) -> Result<(), Error> {
        let (mut leases, mut batches) = (HashMap::from([(0, 0)]), Vec::<(usize, Vec<TxnOp>)>::new());
        for Item { key, value, ttl } in items {
            let lease = match leases.entry(ttl) {
                Entry::Occupied(known) => *known.get(),
                // It must outlast the wait for its own keys.
                Entry::Vacant(slot) => *slot
                    .insert(self.ask("grant a lease", self.client.lease_client().grant(ttl.max(30), None)).await?.id()),
            };
            let (size, put) =
                (key.len() + value.len(), TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease))));
            match batches.last_mut().filter(|(bytes, puts)| puts.len() < BATCH.0 && bytes + size <= BATCH.1) {
                Some((bytes, puts)) => {
                    *bytes += size;
                    puts.push(put);
                }
                None => batches.push((size, vec![put])),
            }
        }
        for (_, puts) in batches {
            self.ask_within(BULK_TIMEOUT, "write", self.client.kv_client().txn(Txn::new().and_then(puts))).await?;
        }
        Ok(())
    }

    /// Deletes the keys under `prefix` but `kept`.
    pub async fn clear(&self, prefix: &str, kept: &[u8]) -> Result<(), Error> {
        let (start, end) = (prefix.as_bytes().max(&[0]).to_vec(), end_of(prefix.as_bytes()));
        let ranges = match kept.starts_with(prefix.as_bytes()) {
            true => vec![(start, kept.to_vec()), ([kept, &[0]].concat(), end)],
            false => vec![(start, end)],
        };
        for (start, end) in ranges {
            let options = DeleteOptions::new().with_range(end);
            self.ask_within(BULK_TIMEOUT, "delete", self.client.kv_client().delete(start, Some(options))).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, key: &[u8]) -> Result<(), Error> {
        self.ask("delete", self.client.kv_client().delete(key, None)).await.map(drop)
    }

    /// It is no error if another has compacted further.
    pub async fn compact(&self, revision: i64) -> Result<(), Error> {
        let physical = etcd_client::CompactionOptions::new().with_physical();
        match self.ask_within(BULK_TIMEOUT, "compact", self.client.kv_client().compact(revision, Some(physical))).await
        {
            Err(Error::Request { reason, .. }) if reason.contains("has been compacted") => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
