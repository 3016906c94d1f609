//! Isolated machines to run Coracle on, and the workload that every kind of machine must pass.
//!
//! Invariant: the product is driven only as a user drives it, through its one file, and only inside a [`Host`] or a
//! [`Vm`]. Neither has a route out, and neither outlives the process that made it.
//!
//! Whatever a test requires panics when it fails. Whatever may need another try returns a `Result`, for [`wait_for`].

pub mod cluster;
mod command;
mod container;
mod host;
mod https;
mod machine;
mod pki;
mod product;
pub mod release;
mod vm;
mod wait;
pub mod workload;

pub use command::{Cmd, Output, quote};
pub use container::{Container, Init};
pub use host::{Host, HostOptions, Lan, NODE_ADDRESS, OUTSIDE_ADDRESS, Unprivileged};
pub use https::{Https, Reply};
pub use machine::{Machine, ProcessInfo, Service, fields};
pub use nix::sys::signal::Signal;
pub use pki::KeyPair;
pub use product::{
    IMAGE, Server, assert_refused, example_image, install, install_example_image, pod, product, program,
};
pub use vm::Vm;
pub use wait::{patience, wait_for, wait_until, wait_until_true};

/// Runs a story's checks in order on one subject, and names each in the test's output.
#[macro_export]
macro_rules! story {
    ($subject:expr => $($check:path),+ $(,)?) => {$(
        eprintln!("-- {}", stringify!($check));
        $check($subject);
    )+};
}
