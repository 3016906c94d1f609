//! Copies keys between a running datastore and a snapshot. It needs a runtime with several threads.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use coracle_etcd::{COMPACT_KEY, Member, Target};
use coracle_host::files::At;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::format::Writer;
use crate::{Error, Header, Snapshot};

const BATCH_ITEMS: usize = 500;
const BATCH_BYTES: usize = 8 << 20;

/// A running datastore.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub target: Target,
    /// The cluster's part of it. One empty prefix is everything.
    pub prefixes: Vec<String>,
}

impl Source {
    pub async fn connect(&self) -> Result<Member, Error> {
        Ok(self.target.connect(Duration::from_secs(5)).await?)
    }
}

/// Writes the keys under `prefixes`, as they are at one revision, to `file`, and syncs it. `path` names it in errors.
pub async fn dump(member: &Member, prefixes: &[String], file: File, path: &Path) -> Result<(), Error> {
    let revision = member.revision().await?;
    let mut writer = Writer::new(file, &Header { revision }).at("write", path)?;
    for prefix in prefixes {
        let mut last = None;
        loop {
            let mut page = member.page(prefix, last.as_deref(), revision).await?;
            block_in_place(|| page.iter().try_for_each(|item| writer.add(item))).at("write", path)?;
            let Some(item) = page.pop() else { break };
            last = Some(item.key);
        }
    }
    Ok(block_in_place(|| writer.finish()).at("write", path)?)
}

/// Stores the snapshot's keys, each at a new revision, and compacts, so that every watcher from before lists again.
pub async fn load(snapshot: &mut Snapshot, member: &Member) -> Result<(), Error> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for item in snapshot.items()? {
        let item = item?;
        bytes += item.value.len();
        // It speaks of the old history.
        batch.extend((item.key != COMPACT_KEY.as_bytes()).then_some(item));
        if batch.len() >= BATCH_ITEMS || bytes >= BATCH_BYTES {
            member.put_all(std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
    }
    member.put_all(batch).await?;
    Ok(member.compact(member.revision().await?).await?)
}
