//! Recently used versions, bounded in bytes.

use std::collections::HashMap;
use std::mem;

use bytes::Bytes;

use crate::KeyValue;
use crate::record::Seq;

/// What an entry costs beyond its key and value: its slot in a partly filled table, and its allocation.
const ENTRY_OVERHEAD: usize = 256;

/// Two generations of half the budget each. When the young one is full the old one is dropped, and with it whatever
/// was not used in the meantime. A row never changes, so nothing needs invalidating.
pub(crate) struct Cache {
    generation_bytes: usize,
    young_bytes: usize,
    young: HashMap<Seq, KeyValue>,
    old: HashMap<Seq, KeyValue>,
}

fn cost(kv: &KeyValue) -> usize {
    kv.key.len() + kv.value.len() + ENTRY_OVERHEAD
}

impl Cache {
    pub fn new(bytes: usize) -> Self {
        Self { generation_bytes: bytes / 2, young_bytes: 0, young: HashMap::new(), old: HashMap::new() }
    }

    pub fn clear(&mut self) {
        *self = Self::new(2 * self.generation_bytes);
    }

    pub fn get(&mut self, seq: Seq) -> Option<KeyValue> {
        if let Some(kv) = self.young.get(&seq) {
            return Some(kv.clone());
        }
        let kv = self.old.remove(&seq)?;
        self.keep(seq, kv.clone());
        Some(kv)
    }

    /// Keeps a copy, since the original may be a slice that holds on to a much larger receive buffer.
    pub fn insert(&mut self, seq: Seq, kv: &KeyValue) {
        if cost(kv) <= self.generation_bytes && !self.young.contains_key(&seq) {
            let mut value = Bytes::from([&kv.key[..], &kv.value[..]].concat());
            let key = value.split_to(kv.key.len());
            self.keep(seq, KeyValue { key, value, ..*kv });
        }
    }

    fn keep(&mut self, seq: Seq, kv: KeyValue) {
        if self.young_bytes + cost(&kv) > self.generation_bytes {
            self.old = mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        self.young_bytes += cost(&kv);
        self.young.insert(seq, kv);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kv(size: usize) -> KeyValue {
        KeyValue { key: "k".into(), value: vec![7; size].into(), ..KeyValue::default() }
    }

    #[test]
    fn it_stays_within_its_budget_and_keeps_what_is_used() {
        let mut cache = Cache::new(20_000);
        cache.insert(0, &kv(10));
        for seq in 1..200 {
            cache.insert(seq, &kv(if seq % 50 == 0 { 30_000 } else { 1000 }));
            assert_eq!(cache.get(0), Some(kv(10)));
            assert!(cache.young.values().chain(cache.old.values()).map(cost).sum::<usize>() <= 20_000);
        }
        assert_eq!(cache.get(1), None);
        assert_eq!(cache.get(199), Some(kv(1000)));
    }
}
