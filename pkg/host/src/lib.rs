//! The seam to the Linux machine: files that survive a power cut, processes, mounts, cgroups and kernel settings.
//!
//! Invariant: this crate knows nothing about Kubernetes, and holds all of the workspace's `unsafe`.

pub mod cgroup;
pub mod command;
pub mod files;
pub mod kernel;
pub mod mounts;
pub mod ports;
pub mod privileges;
pub mod process;
pub mod watch;
