//! What the long-running commands run on, and what stops them.

use std::io;
use std::num::NonZero;
use std::time::Duration;

use anyhow::Context;
use coracle_config::LogSettings;
use coracle_workflow::Cause;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::info;

/// How long blocking work, such as feeding an image archive, may hold up the exit.
const EXIT_DEADLINE: Duration = Duration::from_secs(2);

/// More threads would cost memory, and the Go components need the cores.
const MAX_WORKERS: usize = 4;

pub fn runtime() -> io::Result<Runtime> {
    let workers = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS);
    Builder::new_multi_thread().worker_threads(workers).enable_all().build()
}

/// Runs a server or an agent, which is to end soon after its token is cancelled.
pub fn run_service(
    log: &LogSettings,
    serve: impl AsyncFnOnce(CancellationToken) -> Result<(), Cause>,
) -> anyhow::Result<()> {
    coracle_host::privileges::use_usual_umask();
    crate::logging::init(log)?;
    coracle_host::privileges::raise_open_file_limit().context("cannot raise the limit on open files")?;
    info!("starting Coracle {}", coracle_bundle::Release::own());
    run_command(async { serve(stop_on_signals()?).await })
}

/// For a command that says what it is doing.
pub fn run_reporting(work: impl Future<Output = Result<(), Cause>>) -> anyhow::Result<()> {
    crate::logging::init(&LogSettings::default())?;
    run_command(work)
}

pub fn run_command(work: impl Future<Output = Result<(), Cause>>) -> anyhow::Result<()> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_timeout(EXIT_DEADLINE);
    outcome.map_err(anyhow::Error::from_boxed)
}

/// Must be called inside the runtime.
pub fn stop_on_signals() -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}
