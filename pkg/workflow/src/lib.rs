//! Jobs of named steps. A step is announced in the log, recorded before it runs, and named in its error. One that is
//! started inside another is its sub-step.
//!
//! Invariant: this crate does not know what a step does, and no step depends on the records: each looks at the world.

mod history;
mod report;
mod steps;
mod wait;

pub use history::{Entry, Outcome, load_history};
pub use report::Report;
pub use steps::{StepError, job, keep_history_in, skip, step, watched_job};
pub use wait::{TimedOut, wait_for};

pub type Cause = Box<dyn std::error::Error + Send + Sync>;
