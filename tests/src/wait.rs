//! Bounded waits.

use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

/// Only a failing test waits this long, so it is sized for a loaded machine.
const DEADLINE: Duration = Duration::from_secs(150);
const PAUSE: Duration = Duration::from_millis(200);

/// How many times slower than usual the machine under test is.
pub fn patience() -> u32 {
    let factor = env::var("CORACLE_TEST_PATIENCE").map_or(Ok(1), |factor| factor.parse());
    factor.expect("CORACLE_TEST_PATIENCE must be a whole number")
}

/// The bound on any one command or wait.
fn deadline() -> Duration {
    DEADLINE * patience()
}

/// Repeats `attempt` until it succeeds, or returns its last error at the deadline.
pub(crate) fn retry<T>(pause: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let end = Instant::now() + deadline();
    loop {
        match attempt() {
            Err(_) if Instant::now() < end => thread::sleep(pause),
            outcome => return outcome,
        }
    }
}

/// Repeats `attempt` until it succeeds. At the deadline, panics with its last error.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> T {
    match retry(PAUSE * patience(), attempt) {
        Ok(value) => value,
        Err(error) => panic!("waited {} s for {what}: {error:#}", deadline().as_secs()),
    }
}

/// Repeats `observe` until its text contains `wanted`, and returns that text.
#[track_caller]
pub fn wait_until(wanted: &str, mut observe: impl FnMut() -> Result<String>) -> String {
    wait_for(&format!("`{wanted}`"), || {
        let seen = observe()?;
        ensure!(seen.contains(wanted), "the last output was:\n{seen}");
        Ok(seen)
    })
}

#[track_caller]
pub fn wait_until_true(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()).context("it is not so"));
}
