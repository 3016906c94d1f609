//! A program that is being kept running, as its starter sees it.

use coracle_host::process::{Process, Signal};
use tokio::sync::watch;

/// Follows the program through its restarts.
#[derive(Clone, Debug)]
pub struct Handle(pub(crate) watch::Receiver<Option<Process>>);

impl Handle {
    /// Waits until the program has ended or been replaced since the last call, or since it was first ready.
    /// Once the supervisor has stopped it, this waits for ever.
    pub async fn interrupted(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Forgets the interruptions so far.
    pub fn settle(&mut self) {
        self.0.mark_unchanged();
    }

    /// Keeps the program off the CPU, with all its state, until the result is dropped.
    pub fn hold(&self) -> Held {
        let process = self.0.borrow().clone();
        process.iter().for_each(|process| process.signal(Signal::STOP));
        Held(process)
    }
}

#[must_use]
pub struct Held(Option<Process>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.iter().for_each(|process| process.signal(Signal::CONT));
    }
}
