//! Random requests over a few keys, so that they often meet. Some are invalid on purpose.

use bytes::Bytes;

use crate::pb;
use crate::pb::compare::TargetUnion;
use crate::pb::request_op::Request as Op;

pub struct Dice {
    rng: fastrand::Rng,
    /// The store's, which the revisions in requests stay close to.
    pub revision: i64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { rng: fastrand::Rng::with_seed(seed), revision: 1 }
    }

    pub fn below(&mut self, bound: i32) -> i32 {
        self.rng.i32(..bound).rem_euclid(bound)
    }

    pub fn one_in(&mut self, chances: i32) -> bool {
        self.below(chances) == 0
    }

    pub fn lease(&mut self) -> i64 {
        self.rng.i64(1..=3)
    }

    /// Among them are keys with a NUL, and keys that are not text or differ only in case.
    fn key(&mut self) -> Bytes {
        const KEYS: [&[u8]; 10] = [b"A", b"a", b"a\0", b"a ", b"ab", b"b", b"c", b"d", b"e", b"\xff"];
        if self.one_in(200) { Bytes::new() } else { Bytes::from_static(KEYS[self.rng.usize(..KEYS.len())]) }
    }

    fn end(&mut self) -> Bytes {
        match self.below(6) {
            0 => vec![0].into(),
            1 | 2 => self.key(),
            _ => Bytes::new(),
        }
    }

    fn value(&mut self) -> Bytes {
        // The largest is more than a server reads along with another's write.
        vec![self.rng.u8(..4); if self.one_in(60) { 9000 } else { self.rng.usize(..3) }].into()
    }

    fn near(&mut self) -> i64 {
        if self.one_in(20) { -self.rng.i64(0..3) } else { self.revision + 1 - self.rng.i64(0..14) }
    }

    fn rarely_near(&mut self, chances: i32) -> i64 {
        if self.one_in(chances) { self.near() } else { 0 }
    }

    pub fn range(&mut self) -> pb::RangeRequest {
        let sorted = self.one_in(2);
        pb::RangeRequest {
            key: self.key(),
            range_end: if self.one_in(2) { vec![0].into() } else { self.end() },
            limit: self.rng.i64(-1..4),
            revision: self.rarely_near(3),
            sort_order: if sorted { self.below(3) } else { 0 },
            sort_target: if sorted { self.below(5) } else { 0 },
            serializable: self.one_in(10),
            keys_only: self.one_in(4),
            count_only: self.one_in(8),
            min_mod_revision: self.rarely_near(10),
            max_mod_revision: self.rarely_near(10),
            min_create_revision: self.rarely_near(10),
            max_create_revision: self.rarely_near(10),
        }
    }

    /// etcd panics on a put that keeps the value of a key which its own transaction deleted, so those never keep one.
    pub fn put(&mut self, may_keep: bool) -> pb::PutRequest {
        let ignore_value = may_keep && self.one_in(8);
        pb::PutRequest {
            key: self.key(),
            value: if ignore_value && !self.one_in(9) { Bytes::new() } else { self.value() },
            lease: if self.one_in(5) { self.lease() } else { 0 },
            prev_kv: self.one_in(2),
            ignore_value,
            ignore_lease: may_keep && self.one_in(8),
        }
    }

    pub fn delete(&mut self) -> pb::DeleteRangeRequest {
        pb::DeleteRangeRequest {
            key: self.key(),
            range_end: if self.one_in(4) { self.end() } else { Bytes::new() },
            prev_kv: self.one_in(2),
        }
    }

    fn compare(&mut self) -> pb::Compare {
        let target = self.below(5);
        let target_union = match if self.one_in(9) { self.below(6) } else { target } {
            0 => Some(TargetUnion::Version(self.rng.i64(0..3))),
            1 => Some(TargetUnion::CreateRevision(self.near())),
            2 => Some(TargetUnion::ModRevision(self.near())),
            3 => Some(TargetUnion::Value(self.value())),
            4 => Some(TargetUnion::Lease(self.rng.i64(0..3))),
            _ => None,
        };
        pb::Compare { result: self.below(4), target, key: self.key(), range_end: self.end(), target_union }
    }

    fn ops(&mut self, depth: u8) -> Vec<pb::RequestOp> {
        let count = self.below(4);
        let mut op = || match self.below(8) {
            0 | 1 => Op::RequestRange(self.range()),
            2 => Op::RequestDeleteRange(self.delete()),
            3 if depth < 2 => Op::RequestTxn(self.txn(depth + 1)),
            _ => Op::RequestPut(self.put(false)),
        };
        (0..count).map(|_| pb::RequestOp { request: Some(op()) }).collect()
    }

    pub fn txn(&mut self, depth: u8) -> pb::TxnRequest {
        pb::TxnRequest {
            compare: (0..self.below(3)).map(|_| self.compare()).collect(),
            success: self.ops(depth),
            failure: self.ops(depth),
        }
    }
}
