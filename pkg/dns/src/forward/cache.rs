//! Remembers upstream replies, within a number of bytes.

use std::time::Duration;

use hashlink::LruCache;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record},
};
use tokio::time::Instant;

use super::Question;
use crate::wire::Answer;

const MAX_BYTES: usize = 1 << 20;
/// Charged for each entry on top of its packet and name: the key, the map's node and the allocator's share.
const ENTRY_OVERHEAD: usize = size_of::<(Question, Entry)>() + 64;
/// Short, as is usual in Kubernetes: a host's stub resolver can change networks without our noticing.
const MAX_TTL: u32 = 30;

pub struct Cache {
    entries: LruCache<Question, Entry>,
    bytes: usize,
}

/// Kept as received, which is several times smaller than the decoded records.
struct Entry {
    packet: Box<[u8]>,
    stored: Instant,
    lifetime: Duration,
}

impl Default for Cache {
    fn default() -> Self {
        Self { entries: LruCache::new_unbounded(), bytes: 0 }
    }
}

impl Cache {
    pub fn get(&mut self, question: &Question, now: Instant) -> Option<Answer> {
        let entry = self.entries.get(question)?;
        let age = now.duration_since(entry.stored);
        if age >= entry.lifetime {
            self.remove(question);
            return None;
        }
        Some(aged(Message::from_vec(&entry.packet).ok()?, age.as_secs().try_into().ok()?))
    }

    /// Stores the reply if it may be reused, and returns it as the cache would.
    pub fn insert(&mut self, question: &Question, packet: Vec<u8>, message: Message, now: Instant) -> Answer {
        let answer = aged(message, 0);
        self.remove(question);
        if let Some(ttl @ 1..) = lifetime(question, &answer) {
            let entry = Entry { packet: packet.into(), stored: now, lifetime: Duration::from_secs(ttl.into()) };
            self.bytes += cost(question, &entry);
            self.entries.insert(question.clone(), entry);
        }
        while self.bytes > MAX_BYTES
            && let Some((question, entry)) = self.entries.remove_lru()
        {
            self.bytes -= cost(&question, &entry);
        }
        answer
    }

    fn remove(&mut self, question: &Question) {
        if let Some(entry) = self.entries.remove(question) {
            self.bytes -= cost(question, &entry);
        }
    }
}

fn cost(question: &Question, entry: &Entry) -> usize {
    ENTRY_OVERHEAD + question.name.len() + entry.packet.len()
}

fn aged(message: Message, age: u32) -> Answer {
    let mut answer = Answer::from(message);
    for record in &mut answer.authorities {
        // RFC 2308: a denial lasts for the lesser of the SOA's own TTL and its last field.
        if let RData::SOA(soa) = &record.data {
            record.ttl = record.ttl.min(soa.minimum);
        }
    }
    for record in answer.records.iter_mut().chain(&mut answer.authorities).chain(&mut answer.additionals) {
        record.ttl = record.ttl.min(MAX_TTL).saturating_sub(age);
    }
    answer
}

/// Seconds for which the answer may be reused. A denial without an SOA does not say, so it is not kept.
fn lifetime(question: &Question, answer: &Answer) -> Option<u32> {
    let asked_for = |record: &Record| question.kind.is_any() || record.record_type() == question.kind;
    let found = answer.code == ResponseCode::NoError && answer.records.iter().any(asked_for);
    let denied = answer.authorities.iter().any(|record| matches!(record.data, RData::SOA(_)));
    let records = answer.records.iter().chain(&answer.authorities).chain(&answer.additionals);
    records.map(|record| record.ttl).min().filter(|_| found || denied)
}

#[cfg(test)]
mod tests;
