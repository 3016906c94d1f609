//! Coracle's own log.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result};
use coracle_config::{Given, LogSettings};
use coracle_supervisor::RotatingLog;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

/// The file that `--log` names.
static FILE: OnceLock<Mutex<RotatingLog>> = OnceLock::new();

static IS_JSON: AtomicBool = AtomicBool::new(false);

fn write_to_file(line: &[u8]) {
    if let Some(file) = FILE.get() {
        // A log that cannot be written has nowhere to say so.
        let _ = file.lock().unwrap_or_else(PoisonError::into_inner).write_all(line);
    }
}

/// Hands each line to a function.
struct Lines<F>(F);

impl<F: Fn(&[u8])> Write for Lines<F> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn timestamp(out: &mut Writer<'_>) -> std::fmt::Result {
    let now = time::OffsetDateTime::now_utc();
    write!(out, "{}T{:02}:{:02}:{:02}.{:03}Z", now.date(), now.hour(), now.minute(), now.second(), now.millisecond())
}

/// Libraries are heard only in a debug log: what they would warn of, Coracle reports in its own words.
fn install(LogSettings { debug, is_json, .. }: &LogSettings, sink: impl Fn(&[u8]) + Send + Sync + 'static) {
    let (ours, libraries) =
        if *debug { (LevelFilter::DEBUG, LevelFilter::INFO) } else { (LevelFilter::INFO, LevelFilter::OFF) };
    let format = tracing_subscriber::fmt::layer().with_target(false).with_timer(timestamp as fn(&mut Writer<'_>) -> _);
    let filter = Targets::new().with_target("coracle", ours).with_default(libraries);
    let format = format.with_writer(Mutex::new(Lines(sink)));
    let format = if *is_json { format.json().flatten_event(true).boxed() } else { format.boxed() };
    IS_JSON.store(*is_json, Ordering::Relaxed);
    tracing_subscriber::registry().with(format).with(filter).init();
}

pub fn init(settings: &LogSettings) -> Result<()> {
    if let Some(path) = &settings.file {
        let log = RotatingLog::open(path.clone()).with_context(|| format!("cannot open the log {}", path.display()))?;
        FILE.get_or_init(|| Mutex::new(log));
    }
    let to_stderr = settings.to_stderr;
    install(settings, move |line| {
        write_to_file(line);
        if to_stderr {
            let _ = io::stderr().write_all(line);
        }
    });
    Ok(())
}

/// For settings that cannot be loaded. Under OpenRC, only the file that `--log` names would show why.
pub fn init_for_failure(given: &Given) {
    let _ = init(&LogSettings::of_flags(given));
}

/// For a child whose standard error is a file that it has no right to rename. It empties the file when it is full.
pub fn init_lasting_child() -> Result<()> {
    let log = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    install(&LogSettings::default(), move |line| {
        if log.metadata().is_ok_and(|found| found.len() > RotatingLog::LIMIT) {
            let _ = log.set_len(0);
        }
        let _ = (&log).write_all(line);
    });
    Ok(())
}

/// The last thing that a failed command says.
pub fn report_failure(message: &str) {
    let line = match IS_JSON.load(Ordering::Relaxed) {
        true => {
            let mut now = String::new();
            let _ = timestamp(&mut Writer::new(&mut now));
            format!("{}\n", serde_json::json!({ "timestamp": now, "level": "ERROR", "message": message }))
        }
        false => format!("error: {message}\n"),
    };
    write_to_file(line.as_bytes());
    let _ = io::stderr().write_all(line.as_bytes());
}
