//! Turns flags, settings files and the environment into checked settings, and names the files that Coracle keeps.
//!
//! Invariant: a setting is either honoured or refused by name, and loading writes nothing.

mod args;
mod catalog;
mod command_line;
mod file;
mod layout;
mod names;
mod networks;
mod settings;
mod values;

pub use args::{Args, Overrides};
pub use command_line::{Given, server_flags};
use coracle_host::files::FileError;
pub use layout::{CONFIG_DIR, KUBELET_DIR, Layout, RUN_DIR, User};
pub use names::{NodeName, Taint};
pub use networks::{NetworkSettings, PodNetwork};
pub use settings::{
    ControlPlaneSettings, DatastoreSettings, Environment, KubeconfigSettings, LogSettings, NodeSettings, Secret,
    ServerSettings, Snapshotter, load_data_dir,
};
pub use values::Origin;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `problem` gives the cause and the remedy.
    #[error("{origin}: {problem}")]
    Setting { origin: Origin, problem: String },
    #[error(transparent)]
    File(#[from] FileError),
}

impl Error {
    fn at(origin: &Origin, problem: impl Into<String>) -> Self {
        Self::Setting { origin: origin.clone(), problem: problem.into() }
    }
}
