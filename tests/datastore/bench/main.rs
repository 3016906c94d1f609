//! Measures `coracle datastore` beside etcd and kine, on loopback. docs/performance.md has the method.

#![allow(clippy::unwrap_used, clippy::cast_precision_loss, reason = "a failure ends the run, with the program's log")]

mod contender;
mod report;
mod size;
mod watches;
mod wire;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::contender::Field;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Writes,
    Postgres,
    Watches,
    Size,
}

#[derive(Parser)]
#[command(name = "scripts/bench datastore")]
struct Flags {
    /// The etcd program to compare with; scripts/bench gives the bundled version
    #[arg(long, env = "CORACLE_TEST_ETCD", value_name = "PROGRAM")]
    etcd: PathBuf,
    /// The kine program to compare with; without it, kine's columns stay empty
    #[arg(long, value_name = "PROGRAM")]
    kine: Option<PathBuf>,
    /// The length of one round of writes
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

/// One thread, so that the load takes at most one core from what it measures.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    let flags = Flags::parse();
    let real = |path: &PathBuf| std::path::absolute(path).unwrap();
    let field = Field { etcd: real(&flags.etcd), kine: flags.kine.as_ref().map(real) };
    let (is_wanted, round) =
        (|part| flags.only.is_empty() || flags.only.contains(&part), Duration::from_secs(flags.seconds));
    report::heading();
    if is_wanted(Part::Writes) {
        writes::on_files(&field, round).await;
    }
    if is_wanted(Part::Postgres) {
        writes::on_postgres(&field, round).await;
    }
    if is_wanted(Part::Watches) {
        watches::run(&field).await;
    }
    if is_wanted(Part::Size) {
        size::run(&field).await;
    }
}
