//! The running parts of a server, and the order in which they stop.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::Layout;
use coracle_service::Control;
use coracle_store::Store;
use coracle_workflow::{Cause, StepError};
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::children::Children;
use crate::data_dir::DataDir;

/// How long the datastore may take to finish its work. All that it acknowledged is on disk in any case.
const STORAGE_DEADLINE: Duration = Duration::from_secs(15);

/// Tasks that stop together. If one fails, the server stops.
pub struct Tasks {
    set: JoinSet<()>,
    failures: mpsc::Sender<StepError>,
}

impl Tasks {
    pub fn spawn<T, E: Into<Cause>>(
        &mut self,
        step: &'static str,
        task: impl Future<Output = Result<T, E>> + Send + 'static,
    ) {
        let failures = self.failures.clone();
        self.set.spawn(async move {
            let source = match AssertUnwindSafe(task).catch_unwind().await {
                Ok(Ok(_)) => return,
                Ok(Err(error)) => error.into(),
                Err(_) => "it panicked, which is a bug in Coracle; start the server again".into(),
            };
            // Only the first failure is reported.
            let _ = failures.try_send(StepError { step, source });
        });
    }

    pub fn spawn_endless(&mut self, step: &'static str, task: impl Future<Output = Infallible> + Send + 'static) {
        self.spawn(step, task.map(Ok::<_, Infallible>));
    }
}

/// The datastore's tasks, which are asked to stop and then waited for.
pub struct StorageTasks {
    pub tasks: Tasks,
    pub stop: CancellationToken,
}

impl StorageTasks {
    pub fn spawn_until_stopped<T: 'static, E: Into<Cause> + 'static>(
        &mut self,
        step: &'static str,
        task: impl Future<Output = Result<T, E>> + Send + 'static,
    ) {
        self.tasks.spawn(step, self.stop.clone().run_until_cancelled_owned(task).map(Option::transpose));
    }
}

/// In the order in which they stop.
pub struct Parts {
    /// The listener and the reconcilers, which can be dropped at any point.
    pub front: Tasks,
    pub children: Option<Arc<Children>>,
    pub storage: StorageTasks,
    pub store: Option<Store>,
    pub data_dir: DataDir,
    /// A reset has none.
    pub control: Option<Arc<Control>>,
}

impl Parts {
    pub fn new() -> (Self, mpsc::Receiver<StepError>) {
        let (failures, receiver) = mpsc::channel(1);
        let tasks = || Tasks { set: JoinSet::new(), failures: failures.clone() };
        let storage = StorageTasks { tasks: tasks(), stop: CancellationToken::new() };
        (
            Self { front: tasks(), children: None, storage, store: None, data_dir: DataDir::default(), control: None },
            receiver,
        )
    }

    /// Creates and locks the server's or the agent's folder, and from then on answers commands.
    pub fn occupy(&mut self, layout: &Layout, private: &Path) -> Result<(), Cause> {
        self.data_dir.ensure(layout, private)?;
        if let Some(control) = self.control.clone() {
            self.front.spawn_endless("answering commands", control.bind(private)?);
        }
        Ok(())
    }

    pub fn adopt(&mut self, children: Children) -> Arc<Children> {
        self.control.iter().for_each(|control| _ = control.roster.set(children.supervisor.roster.clone()));
        self.children.insert(children.into()).clone()
    }

    pub async fn stop(mut self) {
        self.front.set.shutdown().await;
        if let Some(children) = &self.children {
            children.supervisor.stop().await;
        }
        self.storage.stop.cancel();
        let close = async {
            while self.storage.tasks.set.join_next().await.is_some() {}
            if let Some(store) = self.store {
                store.close().await;
            }
        };
        if tokio::time::timeout(STORAGE_DEADLINE, close).await.is_err() {
            warn!("the datastore did not close in time; check the disk");
        }
    }
}
