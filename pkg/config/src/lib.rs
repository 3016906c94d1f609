//! Turns flags, settings files and the environment into checked settings, and names the files that Coracle keeps.
//!
//! Invariant: a setting is either honoured or refused by name, and loading writes nothing.

mod agent;
mod args;
mod catalog;
mod command_line;
mod environment;
mod etcd;
mod features;
mod file;
mod layout;
mod names;
mod networks;
mod node;
mod passed;
mod registries;
mod runtime;
mod secret;
mod security;
mod service_options;
mod settings;
mod snapshots;
pub mod tree;
mod values;
pub mod yaml;

pub use agent::{AgentSettings, ServerAddress};
pub use args::{Args, Overrides};
pub use command_line::{Given, agent_flags, data_dir_flags, server_flags, snapshot_flags, token_flags};
use coracle_host::files::FileError;
pub use environment::Environment;
pub use etcd::{EtcdSettings, Reset};
pub use features::{Features, NodeFeatures, Part};
pub use layout::{CONFIG_DIR, KUBELET_DIR, Layout, RUN_DIR, UP_DIR, User};
pub use names::{NodeName, Taint, certificate_name, key_and_value};
pub use networks::{NetworkSettings, PodNetwork};
pub use node::{AddressSettings, NodeSettings, Snapshotter};
pub use passed::Passed;
pub use registries::{ANY_REGISTRY, Registries, RegistryLogin, RegistryTls};
pub use runtime::RuntimeSettings;
pub use secret::Secret;
pub use security::{Cipher, EncryptionSettings};
pub use service_options::ServiceOptions;
pub use settings::{
    ControlPlaneSettings, DatastoreSettings, KubeconfigSettings, LogSettings, ServerSettings, load_data_dir,
};
pub use snapshots::{S3Settings, Schedule, SnapshotSettings, duration, snapshot_name};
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
