//! The benchmarks. `scripts/bench` builds what they need and runs this as root.

mod addons;
mod failover;
mod footprint;
mod meter;
mod scale;
mod stock;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

fn main() -> ExitCode {
    let mut arguments = env::args().skip(1);
    let outcome = match (arguments.next().as_deref(), arguments.len()) {
        (Some("footprint"), _) => parse(arguments).and_then(|options| footprint::run(&options)),
        (Some("failover"), 0) => failover::run(),
        (Some("addons"), 0) => addons::run(),
        (Some("scale"), 0) => scale::run(),
        _ => Err(anyhow::anyhow!("name a benchmark: footprint, or without options, addons, failover or scale")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn parse(mut arguments: impl Iterator<Item = String>) -> Result<footprint::Options> {
    let (mut settle, mut measure) = (60, 60);
    while let Some(flag) = arguments.next() {
        let target = match &*flag {
            "--settle" => &mut settle,
            "--measure" => &mut measure,
            _ => bail!("unknown option `{flag}`; there are --settle and --measure"),
        };
        let seconds = arguments.next().and_then(|value| value.parse().ok());
        *target = seconds.with_context(|| format!("{flag} takes a whole number of seconds"))?;
    }
    ensure!(measure > 0, "--measure takes at least 1 second");
    let stock = env::var_os("CORACLE_BENCH_STOCK").context("there is nothing to compare with; run scripts/bench")?;
    let [settle, measure] = [settle, measure].map(Duration::from_secs);
    Ok(footprint::Options { settle, measure, stock: PathBuf::from(stock) })
}
