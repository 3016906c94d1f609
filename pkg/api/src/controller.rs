//! The loop of a controller that looks at everything, plans, and acts. Every server may run the same one at once.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use coracle_workflow::{Cause, Report};
use kube::Client;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{Events, Kind, Mirror, NodeView, Nodes, Object, Pauses, RECONCILE_DEADLINE, Scope};

/// Changes that come within this pause share a pass. It grows with the time that a pass takes.
const BREATH: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

pub trait Pass: Send {
    /// It may be cancelled at any point, and is repeated after a failure.
    fn pass(&mut self, controller: &Controller) -> impl Future<Output = Result<(), Cause>> + Send;
}

/// Repeats `attempt` until it succeeds.
pub async fn persist<F: Future<Output = Result<(), Cause>>>(what: &'static str, attempt: impl Fn() -> F) {
    for (failures, pause) in (1..).zip(Pauses(Duration::ZERO)) {
        match timeout(RECONCILE_DEADLINE, attempt()).await.map_err(Cause::from).flatten() {
            Ok(()) => return,
            Err(error) => complain(what, failures, error),
        }
        sleep(pause).await;
    }
}

/// A few failures are usually a race with a component that is starting.
fn complain(what: &str, failures: u64, error: Cause) {
    if failures >= 4 && failures.is_power_of_two() {
        warn!(error = %Report(&*error), "cannot bring {what} up to date; retrying");
    }
}

pub struct Controller {
    pub client: Client,
    pub events: Events,
    nodes: Nodes,
    changed: Arc<Notify>,
}

impl Controller {
    pub fn new(client: Client, nodes: Nodes) -> Self {
        Self { events: Events::new(client.clone()), client, nodes, changed: Arc::default() }
    }

    /// A mirror whose changes lead to a pass.
    pub fn mirror<V>(&self, kind: Kind, scope: Scope, view: fn(&Object) -> Option<V>) -> Mirror<V> {
        Mirror {
            client: self.client.clone(),
            kind,
            scope,
            view,
            changed: self.changed.clone(),
            interest: Default::default(),
            running: None,
        }
    }

    /// Waits for their first list.
    pub async fn nodes(&self) -> BTreeMap<String, NodeView> {
        let mut nodes = self.nodes.clone();
        let Some(all) = nodes.wait_for(Option::is_some).await.ok().and_then(|all| all.clone()) else {
            return std::future::pending().await;
        };
        all
    }

    /// Makes a pass now, and after each change of a node or of a mirror. Runs until it is dropped.
    pub async fn run(mut self, what: &'static str, mut work: impl Pass) -> Infallible {
        let (mut pauses, mut failures) = (Pauses(Duration::ZERO), 0);
        loop {
            self.nodes.mark_unchanged();
            let started = Instant::now();
            let outcome = timeout(RECONCILE_DEADLINE, work.pass(&self)).await.map_err(Cause::from).flatten();
            let patience = match outcome {
                Ok(()) => {
                    (pauses, failures) = (Pauses(Duration::ZERO), 0);
                    Duration::MAX
                }
                Err(error) => {
                    failures += 1;
                    complain(what, failures, error);
                    pauses.next().unwrap_or_default()
                }
            };
            sleep((2 * started.elapsed()).clamp(BREATH.0, BREATH.1)).await;
            tokio::select! {
                () = self.changed.notified() => {}
                Ok(()) = self.nodes.changed() => {}
                () = sleep(patience) => {}
            }
        }
    }
}
