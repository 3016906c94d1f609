//! Follows the folder, and gives each file a task of its own, so that none holds up another.

mod deploy;
mod parse;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_api::{Client, Events, Nodes};
use coracle_host::files;
use coracle_host::watch::Changes;
use coracle_workflow::{Cause, Report};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use self::deploy::Deployer;
use self::scan::Source;

/// Changes that come within this pause count as one.
const BREATH: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(15);
/// A file is in memory only while it is being deployed.
const FILES_AT_ONCE: usize = 4;

pub struct Folder {
    pub path: PathBuf,
    /// The add-ons and subfolders whose objects are to be deleted.
    pub disabled: BTreeSet<String>,
}

impl Folder {
    fn look(&self, changes: &mut Option<Changes>) -> Result<BTreeMap<String, Source>, Cause> {
        files::ensure_dir(&self.path, 0o700)?;
        let changes = match changes {
            Some(changes) => changes,
            None => changes.insert(Changes::new()?),
        };
        changes.take();
        let mut sources = scan::scan(self, &mut |path| changes.add(path))?;
        // It is looked at again when it is closed.
        sources.retain(|_, source| !changes.is_being_written(&source.path));
        Ok(sources)
    }

    /// Runs until it is dropped. A deployment that is cut off is finished by the next.
    pub async fn deploy(self, client: Client, nodes: Nodes) -> Infallible {
        let deployer = Arc::new(Deployer {
            events: Events::new(client.clone()),
            client,
            nodes,
            turns: Semaphore::new(FILES_AT_ONCE),
        });
        let (mut changes, mut tasks) = (None, BTreeMap::<String, (Source, AbortOnDropHandle<()>)>::new());
        let mut has_said = false;
        loop {
            let sources = self.look(&mut changes).map_err(|error| Report(&*error).to_string());
            if let Ok(sources) = &sources {
                tasks.retain(|name, (source, _)| sources.get(name) == Some(source));
                if !sources.is_empty() && !deployer.has_node() && !std::mem::replace(&mut has_said, true) {
                    info!("{}", deploy::WAITING);
                }
                for (name, source) in sources {
                    let start =
                        || AbortOnDropHandle::new(tokio::spawn(deployer.clone().run(name.clone(), source.clone())));
                    tasks.entry(name.clone()).or_insert_with(|| (source.clone(), start()));
                }
            }
            let patience =
                sources.map_err(|error| warn!(error, "cannot read the manifests")).map_or(RETRY, |_| Duration::MAX);
            match &changes {
                Some(changes) => _ = timeout(patience, changes.wait()).await,
                None => sleep(patience).await,
            }
            sleep(BREATH).await;
        }
    }
}
