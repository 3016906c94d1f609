//! Keeps child processes running: they start in order, restart with back-off, and stop in reverse.
//!
//! Invariant: this crate knows nothing about Kubernetes.

mod handle;
mod keeper;
mod launch;
mod output;
mod record;
mod roster;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use coracle_host::files::{self, At, FileError};
use coracle_host::process::Unkillable;
pub use handle::{Handle, Held};
pub use output::RotatingLog;
pub use record::{is_running, stop_leftovers};
pub use roster::{Component, Roster};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::keeper::Keeper;
use crate::launch::Launcher;

/// Long enough for a first start on an SD card, or under emulation.
const READY_DEADLINE: Duration = Duration::from_secs(600);
const PROBE_DEADLINE: Duration = Duration::from_secs(15);
const PROBE_PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// The time between SIGTERM and SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start {name} from {path}")]
    Spawn { name: &'static str, path: PathBuf, source: io::Error },
    #[error("{name} stopped while starting ({status}): {last_words}; check its flags and its log, {log}")]
    Exited { name: &'static str, status: String, last_words: String, log: PathBuf },
    #[error("{name} was not ready after {} s ({reason}); see its log, {log}", READY_DEADLINE.as_secs())]
    NotReady { name: &'static str, reason: String, log: PathBuf },
    #[error(transparent)]
    Unkillable(#[from] Unkillable),
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Clone, Debug)]
pub struct Program {
    /// Tags its output, and names its log and its record.
    pub name: &'static str,
    pub path: PathBuf,
    pub args: Vec<String>,
    /// Set over the environment that all children have.
    pub variables: Vec<(OsString, OsString)>,
    pub lifetime: Lifetime,
}

impl Program {
    pub fn ours(name: &'static str, path: PathBuf, args: Vec<String>) -> Self {
        Self { name, path, args, variables: Vec::new(), lifetime: Lifetime::Ours }
    }

    /// This very program, as a lasting child. One from another build, or with other `settings`, is replaced.
    pub fn own_lasting(name: &'static str, args: Vec<String>, settings: &str, records: PathBuf) -> Result<Self, Error> {
        let running = std::path::Path::new("/proc/self/exe");
        let (path, build) = (std::env::current_exe().at("find", running)?, running.metadata().at("read", running)?);
        let version = format!("{settings} {} {}", build.len(), build.mtime());
        Ok(Self { lifetime: Lifetime::Lasting { version, records }, ..Self::ours(name, path, args) })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lifetime {
    /// Ends with the supervisor, even with one that is killed.
    Ours,
    /// Outlives the supervisor, and so bounds its own log. The next one finds it in `records`, and adopts it if
    /// `version` is unchanged.
    Lasting { version: String, records: PathBuf },
}

#[derive(Debug)]
pub struct Options {
    pub logs: PathBuf,
    pub records: PathBuf,
    /// The whole environment of every child.
    pub environment: BTreeMap<OsString, OsString>,
    pub stop_grace: Duration,
}

impl Options {
    pub fn new(logs: PathBuf, records: PathBuf, environment: BTreeMap<OsString, OsString>) -> Self {
        Self { logs, records, environment, stop_grace: STOP_GRACE }
    }
}

pub struct Supervisor {
    launcher: Launcher,
    pub roster: Roster,
    /// In the order of their starts.
    kept: Mutex<Vec<(&'static str, CancellationToken, JoinHandle<()>)>>,
}

impl Supervisor {
    /// Must be called inside the runtime. Creates nothing on disk.
    pub fn new(options: Options) -> io::Result<Self> {
        Ok(Self { launcher: Launcher::new(options)?, roster: Roster::default(), kept: Mutex::default() })
    }

    /// Starts `program`, waits until `probe` succeeds, and from then on keeps it running.
    ///
    /// A program that ends before it is first ready is a failure and is not restarted, since that is nearly always a
    /// bad flag. After an error or a cancellation, [`Self::stop`] still stops whatever was started.
    pub async fn start<F>(&self, program: Program, probe: impl Fn() -> F) -> Result<Handle, Error>
    where
        F: Future<Output = Result<(), String>>,
    {
        let options = self.launcher.options();
        files::ensure_dir(&options.logs, 0o700)?;
        files::ensure_dir(self.launcher.records(&program), 0o700)?;
        let (name, log) = (program.name, self.launcher.log_path(&program));
        let keeper = Keeper::new(self.launcher.clone(), program);
        let (stop, ready) = (keeper.stop.clone(), keeper.ready.clone());
        self.roster.add((name, keeper.current.subscribe(), keeper.exits.clone()));
        let mut handle = Handle(keeper.current.subscribe());
        let (report, mut reports) = tokio::sync::mpsc::channel(2);
        self.kept.lock().unwrap_or_else(PoisonError::into_inner).push((name, stop, tokio::spawn(keeper.run(report))));

        // Probing must wait for the launch, or it could succeed against a predecessor.
        reports.recv().await.transpose()?;
        handle.settle();
        tokio::select! {
            Some(Err(error)) = reports.recv() => return Err(error),
            outcome = wait_until(probe) => outcome.map_err(|reason| Error::NotReady { name, reason, log })?,
        }
        ready.cancel();
        debug!(component = name, "ready");
        // It may have ended between its probe and now.
        reports.recv().await.transpose().map(|_| handle)
    }

    /// Stops a lasting program for good, whichever supervisor started it. It can be repeated.
    pub async fn retire(&self, name: &str, records: &std::path::Path) -> Result<(), Error> {
        let kept: Vec<_> =
            self.kept.lock().unwrap_or_else(PoisonError::into_inner).extract_if(.., |kept| kept.0 == name).collect();
        for (_, stop, keeper) in kept {
            stop.cancel();
            let _ = keeper.await;
        }
        self.roster.remove(name);
        if let Some(record) = record::Record::load(&record::Record::path(records, name)) {
            record.process.stop(self.launcher.options().stop_grace).await?;
        }
        Ok(())
    }

    /// Stops the programs one by one, the last started first. Lasting ones stay.
    pub async fn stop(&self) {
        let next = || self.kept.lock().unwrap_or_else(PoisonError::into_inner).pop();
        while let Some((_, stop, keeper)) = next() {
            stop.cancel();
            // A keeper that panicked has already said so, and the others must still be stopped.
            let _ = keeper.await;
        }
    }
}

/// Probes until it succeeds, often at first. At the deadline, gives the last reason for failure.
pub async fn wait_until<F: Future<Output = Result<(), String>>>(probe: impl Fn() -> F) -> Result<(), String> {
    let started = Instant::now();
    loop {
        match timeout(PROBE_DEADLINE, probe()).await.unwrap_or_else(|_| Err("no answer".into())) {
            Err(_) if started.elapsed() < READY_DEADLINE => {}
            outcome => return outcome,
        }
        sleep((started.elapsed() / 50).clamp(PROBE_PAUSE.0, PROBE_PAUSE.1)).await;
    }
}
