//! The records of jobs on disk. Format 1 is a JSON [`Record`] on each line.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use coracle_host::files::{self, FileError};
use serde::{Deserialize, Serialize};
use tracing::debug;

const FORMAT: u32 = 1;
/// A larger file is set aside when a job begins, in place of the one before.
const FILE_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// It still runs, or was interrupted.
    Started,
    Done,
    Failed(String),
    Skipped(String),
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    /// Names one run of a job.
    run: u32,
    unix_millis: u64,
    path: Vec<String>,
    outcome: Outcome,
}

/// Hears of each record, with the job and each step down to the one concerned.
pub(crate) type Watcher = Box<dyn Fn(&[&str], &Outcome) + Send + Sync>;

pub(crate) struct Journal {
    run: u32,
    pub watcher: Option<Watcher>,
    /// The lines that are not written yet, and where they go.
    state: Mutex<(Vec<u8>, Option<PathBuf>)>,
}

fn older(file: &Path) -> PathBuf {
    file.with_added_extension("1")
}

impl Journal {
    pub fn new() -> Self {
        // A power cut may have left a line unfinished.
        Self { run: fastrand::u32(..), watcher: None, state: Mutex::new((b"\n".into(), None)) }
    }

    pub fn open(&self, file: PathBuf) {
        if fs::metadata(&file).is_ok_and(|found| found.len() > FILE_BYTES) {
            let _ = fs::rename(&file, older(&file));
        }
        self.write(|_, target| *target = Some(file));
    }

    pub fn record(&self, path: &[&str], outcome: Outcome) {
        self.watcher.iter().for_each(|watcher| watcher(path, &outcome));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into();
        let path = path.iter().map(|&name| name.to_owned()).collect();
        let record = Record { format: FORMAT, run: self.run, unix_millis: now.unwrap_or_default(), path, outcome };
        let line = serde_json::to_string(&record).expect("a record is valid JSON") + "\n";
        self.write(|pending, _| pending.extend(line.bytes()));
    }

    /// A full disk must not stop the job that might free it, so a failure only costs the records.
    fn write(&self, change: impl FnOnce(&mut Vec<u8>, &mut Option<PathBuf>)) {
        let (pending, target) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        change(pending, target);
        let Some(file) = target else { return };
        let lines = std::mem::take(pending);
        let append = || -> io::Result<()> {
            file.parent().map(|dir| files::ensure_dir(dir, 0o700)).transpose().map_err(io::Error::other)?;
            File::options().append(true).create(true).mode(0o600).open(&*file)?.write_all(&lines)
        };
        if let Err(error) = append() {
            debug!(%error, "cannot write the history");
        }
    }
}

/// A job or one of its steps.
#[derive(Debug)]
pub struct Entry {
    pub started: SystemTime,
    /// `None` if it has not ended.
    pub took: Option<Duration>,
    /// The job, and then each step down to this one.
    pub path: Vec<String>,
    pub outcome: Outcome,
    run: u32,
}

/// Oldest first. Lines that cannot be read are passed over.
pub fn load_history(file: &Path) -> Result<Vec<Entry>, FileError> {
    let text = [files::load(&older(file))?, files::load(file)?].map(Option::unwrap_or_default).concat();
    let records = text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Record>(line).ok());
    let mut entries: Vec<Entry> = Vec::new();
    for Record { run, unix_millis, path, outcome, .. } in records.filter(|record| record.format == FORMAT) {
        let at = UNIX_EPOCH + Duration::from_millis(unix_millis);
        let is_open = |entry: &&mut Entry| (entry.run, &entry.path, &entry.outcome) == (run, &path, &Outcome::Started);
        match entries.iter_mut().rev().find(is_open) {
            Some(entry) => (entry.took, entry.outcome) = (at.duration_since(entry.started).ok(), outcome),
            None => entries.push(Entry { started: at, took: None, path, outcome, run }),
        }
    }
    Ok(entries)
}
