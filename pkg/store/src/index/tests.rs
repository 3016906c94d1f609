//! The index against a model that keeps a full copy of the store at every revision.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::eval::Draft;

#[derive(Clone, Debug)]
enum Action {
    Put {
        key: u8,
        lease: LeaseId,
    },
    Delete {
        start: u8,
        len: u8,
    },
    Lease(LeaseId),
    Revoke(LeaseId),
    Compact {
        back: i64,
    },
    Collect {
        limit: usize,
    },
    /// Throws the index away and replays the rows that are left.
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        10 => (1..20u8, 0..3i64).prop_map(|(key, lease)| Action::Put { key, lease }),
        2 => (1..20u8, 1..6u8).prop_map(|(start, len)| Action::Delete { start, len }),
        2 => (1..3i64).prop_map(Action::Lease),
        1 => (1..3i64).prop_map(Action::Revoke),
        1 => (0..12i64).prop_map(|back| Action::Compact { back }),
        2 => (1..6usize).prop_map(|limit| Action::Collect { limit }),
        1 => Just(Action::Crash),
    ]
}

fn keys(start: u8, end: u8) -> KeyRange {
    KeyRange::new(vec![start], vec![end])
}

type State = BTreeMap<u8, KeyValue>;

struct World {
    index: Index,
    /// What would be on disk.
    log: BTreeMap<Seq, Entry>,
    /// The model: the state at each revision, the leases and the compact revision.
    states: Vec<State>,
    leases: Vec<LeaseId>,
    compacted: Revision,
}

impl World {
    fn new() -> Self {
        let (index, states) = (Index::new(NEVER_COMPACTED), vec![State::new(); 2]);
        Self { index, log: BTreeMap::new(), states, leases: Vec::new(), compacted: NEVER_COMPACTED }
    }

    fn revision(&self) -> Revision {
        Revision::try_from(self.states.len()).unwrap() - 1
    }

    fn state(&self, revision: Revision) -> &State {
        &self.states[usize::try_from(revision).unwrap()]
    }

    fn act(&mut self, action: &Action) {
        let mut draft = Draft::new(&self.index, Now::read());
        let (mut state, next) = (self.state(self.revision()).clone(), self.revision() + 1);
        match *action {
            Action::Put { key, lease } => {
                let lease = if self.leases.contains(&lease) { lease } else { 0 };
                let new = KeyValue { key: vec![key].into(), create_revision: next, ..KeyValue::default() };
                let kv = state.entry(key).or_insert(new);
                (kv.value, kv.mod_revision, kv.version, kv.lease) =
                    (next.to_string().into(), next, kv.version + 1, lease);
                draft.put(next, kv.key.clone(), kv.value.clone(), lease);
            }
            Action::Delete { start, len } => {
                state.retain(|key, _| !(start..start + len).contains(key));
                draft.delete(next, &keys(start, start + len));
            }
            Action::Lease(id) if self.leases.contains(&id) => drop(draft.renew(id).unwrap()),
            Action::Lease(id) => self.leases.push(draft.grant(id, 3600).unwrap().id),
            Action::Revoke(id) => {
                assert_eq!(draft.revoke(id).is_ok(), self.leases.contains(&id));
                self.leases.retain(|other| *other != id);
                state.retain(|_, kv| kv.lease != id);
            }
            Action::Compact { back } => {
                let to = self.revision() - back;
                assert_eq!(draft.compact(to).is_ok(), to > self.compacted);
                self.compacted = self.compacted.max(to);
            }
            Action::Collect { limit } => {
                for seq in draft.collect(limit, 0) {
                    assert!(self.log.remove(&seq).is_some(), "row {seq} is collected twice");
                }
            }
            Action::Crash => {
                let seq = self.index.seq();
                self.index = Index::new(self.compacted);
                self.log.values().for_each(|entry| self.index.apply(entry, Now::read()));
                return assert_eq!(self.index.seq(), seq);
            }
        }
        if state != *self.state(self.revision()) {
            self.states.push(state);
        }
        let (index, entries) = draft.into_parts();
        self.index = index;
        self.log.extend(entries.into_iter().map(|entry| (entry.seq, entry)));
    }

    fn load(&self, row: RowRef) -> KeyValue {
        let kv = self.log[&row.seq].key_value().unwrap();
        assert_eq!(row.size, kv.key.len() + kv.value.len());
        kv
    }

    fn check(&self, start: u8, end: u8) {
        assert_eq!((self.index.revision(), self.index.compact_revision()), (self.revision(), self.compacted));
        let range = keys(start, end);
        for revision in self.compacted.max(1)..=self.revision() {
            let state = self.state(revision);
            let expected: Vec<_> = state.values().filter(|kv| (start..end).contains(&kv.key[0])).cloned().collect();
            let found: Vec<_> = self.index.range(&range, revision).map(|found| self.load(found.row)).collect();
            assert_eq!(found, expected, "at revision {revision}");
            assert_eq!(self.index.count(&range, revision), expected.len() as u64, "at revision {revision}");

            let before = self.state(revision - 1);
            let changes: Vec<_> = self.index.changes_from(revision).take_while(|c| c.revision == revision).collect();
            let changed = (0..30).filter(|key| before.get(key) != state.get(key));
            assert!(changes.iter().map(|change| change.key[0]).eq(changed), "at revision {revision}");
            for change in changes {
                assert_eq!(change.row.map(|row| self.load(row)).as_ref(), state.get(&change.key[0]));
                assert_eq!(change.prev.map(|row| self.load(row)).as_ref(), before.get(&change.key[0]));
            }
        }
        for id in 1..3 {
            assert_eq!(self.index.leases().get(id).is_some(), self.leases.contains(&id));
            let attached = self.state(self.revision()).values().filter(|kv| kv.lease == id).map(|kv| kv.key[0]);
            assert!(self.index.leases().keys(id).map(|key| key[0]).eq(attached));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]
    #[test]
    fn the_index_matches_the_model_through_collection_and_crashes(steps in vec((action(), 1..10u8, 5..25u8), 1..150)) {
        let mut world = World::new();
        for (action, start, end) in &steps {
            world.act(action);
            world.check(*start, *end);
        }

        // Once everything is compacted and collected, a row remains for each key and lease, and for the compaction.
        let put = Action::Put { key: 29, lease: 0 };
        for action in [put, Action::Compact { back: 0 }, Action::Collect { limit: usize::MAX }] {
            world.act(&action);
        }
        let live = world.state(world.revision()).len();
        prop_assert_eq!(world.log.len(), live + world.leases.len() + 1);
        prop_assert_eq!((world.index.keys.iter().count(), world.index.history.iter().count()), (live, 1));
    }
}

#[test]
fn a_key_and_a_change_take_the_documented_memory() {
    assert!(size_of::<(Key, Head)>() <= 64);
    assert!(size_of::<(Position, Link)>() <= 48);
}
