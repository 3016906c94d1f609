//! How far an upgrade is. Format 1 of `upgrade/state.json` is [`Record`]. Both releases read it.

use std::path::{Path, PathBuf};

use coracle_bundle::Release;
use coracle_config::Layout;
use coracle_host::files::{self, Access};
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
pub const SNAPSHOT_NAME: &str = "pre-upgrade";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Requested,
    OnTrial,
    Done,
    RolledBack(String),
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub stage: Stage,
    pub to: Release,
    /// How long the new release may take to be healthy.
    pub seconds: u64,
    pub snapshot: Option<String>,
}

impl Record {
    pub fn new(to: Release, seconds: u64, snapshot: Option<String>) -> Self {
        Self { format: FORMAT, stage: Stage::Requested, to, seconds, snapshot }
    }

    /// One that cannot be read must not keep the node from starting.
    pub fn load(layout: &Layout) -> Option<Self> {
        let found: Self = serde_json::from_slice(&files::load(&layout.upgrade().join("state.json")).ok()??).ok()?;
        (found.format == FORMAT).then_some(found)
    }

    pub fn save(&mut self, layout: &Layout, stage: Stage) -> Result<(), Cause> {
        self.stage = stage;
        Ok(files::ensure_file(&layout.upgrade().join("state.json"), &serde_json::to_vec(self)?, Access::PRIVATE)?)
    }
}

/// Where a command leaves the new binary. From a pod, it may see no other folder of the host's.
pub fn staged(layout: &Layout) -> PathBuf {
    layout.upgrade().join("incoming/coracle")
}

/// The folder from which a binary runs while it is on trial. It is on the file system of `program`.
pub fn bench(program: &Path) -> PathBuf {
    program.with_file_name(".coracle-next")
}
