//! `coracle up` and `coracle remove`: a whole cluster from one file, over SSH.
//!
//! ```text
//! file ──┐
//!        ├─ survey ─ World ─ plan ─ Actions ─ act ─ session ═ ssh ═ host
//! hosts ─┘   └────────────────── again ───────┘
//! ```
//!
//! Invariant: the workstation keeps no state. Every action can be cut short and done again, and what it sends to a
//! host is data on a pipe, never part of a command.

mod act;
mod binaries;
mod file;
mod fleet;
mod host;
mod identity;
mod kubeconfig;
mod marks;
mod model;
mod plan;
mod progress;
mod protocol;
mod remove;
mod render;
mod session;
mod ssh;
mod survey;
mod up;

use std::time::Duration;

pub use file::{ClusterFile, Faults};
pub use host::serve_host;
pub use remove::remove;
pub use up::up;

/// The subcommand that runs [`serve_host`]. Every release has it.
pub const HOST_COMMAND: &str = "serve-up";

pub struct Options {
    pub is_dry_run: bool,
    /// Hosts may be removed from a cluster that nothing but they tie to the file.
    pub adopts: bool,
    /// For one step.
    pub limit: Duration,
    /// The folder of this release's binaries.
    pub from: Option<String>,
}
