//! Decides whether a concurrent history is linearizable.
//!
//! Each answer names its revision, so no order has to be searched for. The history is linearizable if every answer is
//! right for its revision, and if revisions never go back from one call to a call that began after it ended.

use std::collections::{BTreeMap, HashMap};

/// A write as a watch reported it. Each one has a revision and a value of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub revision: i64,
    pub key: String,
    pub value: String,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// With the revision that the key was last changed at, or zero.
    Read { saw: i64 },
    /// Conditional on the key having been last changed at `expected`.
    Write { expected: i64, value: String, stored: bool },
}

#[derive(Clone, Debug)]
pub struct Call {
    pub key: String,
    pub action: Action,
    /// Ticks of one clock that all callers share.
    pub began: u64,
    pub ended: u64,
    /// `None` for a call that failed, and so may or may not have taken effect.
    pub revision: Option<i64>,
}

/// `logs` holds what each watch reported, from revision 2 on.
pub fn check(calls: &[Call], logs: &[Vec<Change>]) -> Result<(), String> {
    let log = &logs[0];
    if let Some((change, due)) = log.iter().zip(2..).find(|(change, due)| change.revision != *due) {
        return Err(format!("a watch has a gap or a repeat: {change:?} came when {due} was due"));
    }
    if logs.iter().any(|other| other != log) {
        return Err("two watches disagree".into());
    }
    let versions: BTreeMap<(&str, i64), &Change> =
        log.iter().map(|change| ((&*change.key, change.revision), change)).collect();
    let version_at =
        |key: &str, revision| versions.range((key, 0)..=(key, revision)).next_back().map_or(0, |((_, at), _)| *at);
    let mut unclaimed: HashMap<&str, &Change> = log.iter().map(|change| (&*change.value, change)).collect();
    if unclaimed.len() != log.len() {
        return Err("a write was stored twice".into());
    }

    // When each call began and ended, the revision that it saw, and whether it made that revision.
    let mut order = Vec::new();
    for call in calls {
        let (is_right, made) = match (&call.action, call.revision) {
            (Action::Read { saw }, revision) => (revision.is_none_or(|at| version_at(&call.key, at) == *saw), None),
            (Action::Write { expected, value, stored }, revision) => match (unclaimed.remove(&**value), revision) {
                (Some(change), _) => {
                    let was_allowed = change.key == call.key && version_at(&call.key, change.revision - 1) == *expected;
                    (was_allowed && revision.is_none_or(|at| *stored && at == change.revision), Some(change.revision))
                }
                (None, Some(at)) => (!stored && version_at(&call.key, at) != *expected, None),
                (None, None) => (true, None),
            },
        };
        if !is_right || call.revision.is_some_and(|at| at > log.last().map_or(1, |last| last.revision)) {
            return Err(format!("an answer does not fit the log: {call:?}"));
        }
        // A failed write may take effect at any later time.
        order.extend(
            made.or(call.revision).map(|at| (call.began, call.revision.map(|_| call.ended), at, made.is_some())),
        );
    }
    if let Some(change) = unclaimed.values().next() {
        return Err(format!("nobody wrote {change:?}"));
    }

    let mut ends: Vec<(u64, i64)> = order.iter().filter_map(|&(_, ended, at, _)| Some((ended?, at))).collect();
    ends.sort_unstable();
    order.sort_unstable();
    let (mut ends, mut seen) = (ends.into_iter().peekable(), 0);
    for (began, _, at, is_write) in order {
        while let Some((_, earlier)) = ends.next_if(|(ended, _)| *ended < began) {
            seen = seen.max(earlier);
        }
        if at < seen + i64::from(is_write) {
            return Err(format!("a call at tick {began} got revision {at}, after {seen} had been seen"));
        }
    }
    Ok(())
}

#[test]
fn planted_faults_are_found() {
    let change = |revision, value: &str| Change { revision, key: "k".into(), value: value.into() };
    let call = |began, action, revision| Call { key: "k".into(), action, began, ended: began + 1, revision };
    let write = |expected, value: &str, stored| Action::Write { expected, value: value.into(), stored };
    let log = vec![change(2, "a"), change(3, "b")];
    let calls = vec![
        call(0, write(0, "a", true), Some(2)),
        call(10, write(2, "b", false), None),
        call(20, write(2, "c", false), Some(3)),
        call(30, Action::Read { saw: 3 }, Some(3)),
    ];
    let verdict = |plant: &dyn Fn(&mut Vec<Call>, &mut Vec<Change>)| {
        let (mut calls, mut log) = (calls.clone(), log.clone());
        plant(&mut calls, &mut log);
        check(&calls, &[log]).err().unwrap_or_default()
    };
    assert_eq!(verdict(&|_, _| ()), "");
    assert!(
        verdict(&|calls, _| calls[3] = call(30, Action::Read { saw: 2 }, Some(2))).contains("after 3 had been seen")
    );
    assert!(verdict(&|calls, _| calls[3].action = Action::Read { saw: 2 }).contains("does not fit"));
    assert!(verdict(&|calls, _| calls[1] = call(10, write(2, "b", false), Some(2))).contains("does not fit"));
    assert!(verdict(&|calls, _| calls[1].action = write(0, "b", false)).contains("does not fit"));
    assert!(verdict(&|calls, _| calls.push(call(40, write(3, "lost", true), Some(4)))).contains("does not fit"));
    assert!(verdict(&|calls, _| calls[1].began = 35).contains("had been seen"));
    assert!(verdict(&|_, log| log.push(change(4, "b"))).contains("stored twice"));
    assert!(verdict(&|_, log| log.push(change(4, "x"))).contains("nobody wrote"));
    assert!(verdict(&|_, log| log[1].revision = 4).contains("a gap"));
    assert_eq!(check(&calls, &[log.clone(), log[..1].to_vec()]).unwrap_err(), "two watches disagree");
}
