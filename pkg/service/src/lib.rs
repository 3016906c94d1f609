//! Coracle as a service of its machine: the files of systemd and OpenRC, and the socket of a running instance.
//!
//! Invariant: a user's text reaches the service as text, and no secret is written anywhere but the environment file.

mod control;
mod environment_file;
mod init;
mod installed;
mod notify;
mod openrc;
mod systemd;

use std::path::PathBuf;

pub use control::{Control, Instance, Role};
use coracle_host::command::CommandError;
use coracle_host::files::FileError;
pub use init::Init;
pub use installed::Installed;
pub use notify::{LAST_WORDS_VARIABLE, notify_failure, notify_ready};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is damaged, or from a newer release; run the release that wrote it, or remove it and install again")]
    Unreadable(PathBuf),
    #[error("{path}, line {line}: this cannot be read; write NAME=\"VALUE\"")]
    BadLine { path: PathBuf, line: usize },
    #[error("the variable {0} has a line break in it; remove that")]
    LineBreak(String),
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    File(#[from] FileError),
}
