//! The task that keeps one program running.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coracle_host::process::Process;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::launch::{Ending, Launcher, Running};
use crate::{Error, Lifetime, Program};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// A run this long counts as healthy, and resets the back-off.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

fn plan_delay(previous: Duration, ran_for: Duration) -> Duration {
    if ran_for >= HEALTHY_RUN { FIRST_DELAY } else { (previous * 2).clamp(FIRST_DELAY, LONGEST_DELAY) }
}

pub struct Keeper {
    launcher: Launcher,
    program: Program,
    /// `None` between an exit and the restart.
    pub current: watch::Sender<Option<Process>>,
    pub exits: Arc<AtomicU32>,
    pub stop: CancellationToken,
    /// Cancelled once the program has been seen ready.
    pub ready: CancellationToken,
}

impl Keeper {
    pub fn new(launcher: Launcher, program: Program) -> Self {
        Self {
            launcher,
            program,
            current: watch::Sender::new(None),
            exits: Arc::default(),
            stop: CancellationToken::new(),
            ready: CancellationToken::new(),
        }
    }

    /// Reports the launch, and then an error if the program ends before it is ready. `report` closes when it is.
    pub async fn run(self, report: mpsc::Sender<Result<(), Error>>) {
        // Sends fail only if the starter was cancelled, and then nobody needs to know.
        let mut running = match self.launcher.adopt_or_launch(&self.program).await {
            Ok(running) => running,
            Err(error) => return drop(report.try_send(Err(error))),
        };
        self.current.send_replace(running.process.clone());
        let _ = report.try_send(Ok(()));
        tokio::select! {
            biased;
            () = self.stop.cancelled() => return self.release(running).await,
            () = self.ready.cancelled() => drop(report),
            Ending { status, last_words } = running.ended() => {
                let (name, log) = (self.program.name, self.launcher.log_path(&self.program));
                return drop(report.try_send(Err(Error::Exited { name, status, last_words, log })));
            }
        }
        self.keep(running).await;
    }

    async fn keep(&self, first: Running) {
        let component = self.program.name;
        let (mut launched, mut delay) = (Ok(first), Duration::ZERO);
        loop {
            let started = Instant::now();
            let Ending { status, last_words } = match launched {
                Ok(mut running) => match self.stop.run_until_cancelled(running.ended()).await {
                    Some(ending) => ending,
                    None => return self.release(running).await,
                },
                Err(error) => Ending::unlaunched(&error),
            };
            self.current.send_replace(None);
            self.exits.fetch_add(1, Ordering::Relaxed);
            delay = plan_delay(delay, started.elapsed());
            let retry_in = delay + delay.mul_f64(fastrand::f64() / 4.0);
            warn!(component, status, last_words, retry_in = format_args!("{retry_in:.1?}"), "process ended");
            if self.stop.run_until_cancelled(sleep(retry_in)).await.is_none() {
                return;
            }
            info!(component, "restarting");
            launched = self.launcher.launch(&self.program).await;
            self.current.send_replace(launched.as_ref().ok().and_then(|running| running.process.clone()));
        }
    }

    async fn release(&self, running: Running) {
        if self.program.lifetime == Lifetime::Ours
            && let Err(error) = running.stop(self.launcher.options().stop_grace).await
        {
            warn!(component = self.program.name, %error, "cannot stop a process");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_a_healthy_run_resets_it() {
        let delays = std::iter::successors(Some(Duration::ZERO), |&delay| Some(plan_delay(delay, Duration::ZERO)));
        let millis: Vec<u128> = delays.skip(1).take(9).map(|delay| delay.as_millis()).collect();
        assert_eq!(millis, [250, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000]);
        assert_eq!(plan_delay(LONGEST_DELAY, HEALTHY_RUN), FIRST_DELAY);
    }
}
