//! Records of running children, by which a later supervisor finds those that a killed one left behind.

use std::path::{Path, PathBuf};

use coracle_host::files::{self, Access, FileError};
use coracle_host::process::Process;
use serde::{Deserialize, Serialize};

use crate::{Error, Lifetime, Program, STOP_GRACE};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub process: Process,
    /// Set for a lasting program.
    pub version: Option<String>,
}

impl Record {
    pub fn path(dir: &Path, name: &str) -> PathBuf {
        dir.join(format!("{name}.json"))
    }

    /// A record that cannot be read names no process.
    pub fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&files::load(path).ok()??).ok()
    }

    pub fn save(dir: &Path, program: &Program, process: &Process) -> Result<(), FileError> {
        let version = match &program.lifetime {
            Lifetime::Ours => None,
            Lifetime::Lasting { version, .. } => Some(version.clone()),
        };
        let json = serde_json::to_vec(&Self { format: FORMAT, process: process.clone(), version });
        files::ensure_file(&Self::path(dir, program.name), &json.expect("a record is valid JSON"), Access::PRIVATE)
    }
}

pub fn is_running(records: &Path, name: &str) -> bool {
    Record::load(&Record::path(records, name)).is_some_and(|record| record.process.is_alive())
}

/// Stops the recorded processes that still run, and waits until they are gone. Their supervisor must have ended.
pub async fn stop_leftovers(records: &Path) -> Result<(), Error> {
    for record in files::list(records)?.iter().filter_map(|path| Record::load(path)) {
        record.process.stop(STOP_GRACE).await?;
    }
    Ok(())
}
