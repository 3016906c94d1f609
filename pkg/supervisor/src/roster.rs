//! What a supervisor is keeping, for whoever reports on it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use coracle_host::process::Process;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Component {
    pub name: String,
    /// `None` between an exit and the restart.
    pub pid: Option<u32>,
    pub exits: u32,
}

type Entry = (&'static str, watch::Receiver<Option<Process>>, Arc<AtomicU32>);

/// Clones share it.
#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Vec<Entry>>>);

impl Roster {
    pub(crate) fn add(&self, entry: Entry) {
        self.remove(entry.0);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(entry);
    }

    pub(crate) fn remove(&self, name: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|entry| entry.0 != name);
    }

    pub fn list(&self) -> Vec<Component> {
        let describe = |(name, process, exits): &Entry| Component {
            name: (*name).to_owned(),
            pid: process.borrow().as_ref().map(|process| process.pid),
            exits: exits.load(Ordering::Relaxed),
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().map(describe).collect()
    }
}
