//! Where files are kept.

use std::path::{Path, PathBuf};

use crate::values::Values;
use crate::{Environment, Error, Given};

pub const CONFIG_DIR: &str = "/etc/coracle";
/// What `coracle up` has given this machine.
pub const UP_DIR: &str = "/etc/coracle/up";
/// State that ends with the boot.
pub const RUN_DIR: &str = "/run/coracle";
/// Fixed, whatever the data dir: CSI drivers assume it.
pub const KUBELET_DIR: &str = "/var/lib/kubelet";

/// Who runs Coracle, which decides the default paths.
#[derive(Clone, Debug, PartialEq)]
pub enum User {
    Root,
    Other { home: PathBuf },
}

impl User {
    pub fn data_dir(&self) -> PathBuf {
        match self {
            Self::Root => "/var/lib/coracle".into(),
            Self::Other { home } => home.join(".coracle"),
        }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        match self {
            Self::Root => Path::new(CONFIG_DIR).join("kubeconfig.yaml"),
            Self::Other { home } => home.join(".kube/coracle.yaml"),
        }
    }
}

/// The files under a data dir.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    root: PathBuf,
}

impl Layout {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub(crate) fn from_values(values: &Values, environment: &Environment) -> Result<Self, Error> {
        Ok(Self::new(values.path("data-dir")?.unwrap_or_else(|| environment.user.data_dir())))
    }

    /// For a command that works on the data dir of a server or an agent.
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        Self::from_values(&Values::load(given, environment)?, environment)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Unpacked bundles. The only folder that is open to every user.
    pub fn bundles(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    /// Records of the children that outlive the server. They must be found even if the data dir is gone.
    pub fn lasting_processes() -> PathBuf {
        Path::new(RUN_DIR).join("processes")
    }

    /// Sockets and state of this boot that are root's alone.
    pub fn private_run_dir() -> PathBuf {
        Path::new(RUN_DIR).join("private")
    }

    /// Records of the children that end with the server.
    pub fn processes(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn server(&self) -> PathBuf {
        self.root.join("server")
    }

    pub fn manifests(&self) -> PathBuf {
        self.server().join("manifests")
    }

    /// Holds a folder for each running Helm.
    pub fn helm(&self) -> PathBuf {
        self.server().join("helm")
    }

    pub fn token(&self) -> PathBuf {
        self.server().join("token")
    }

    /// The token's older name, which provisioning tools read.
    pub fn node_token(&self) -> PathBuf {
        self.server().join("node-token")
    }

    pub fn agent_token(&self) -> PathBuf {
        self.server().join("agent-token")
    }

    /// Exists from a reset until the next start.
    pub fn reset_mark(&self) -> PathBuf {
        self.server().join("reset")
    }

    /// Outside the data dir, so that a machine keeps its name when that is removed.
    pub fn node_password() -> PathBuf {
        Path::new(CONFIG_DIR).join("node/password")
    }

    /// Lists the services whose keys the next start replaces.
    pub fn rotation_mark(&self) -> PathBuf {
        self.processes().join("rotate")
    }

    pub fn upgrade(&self) -> PathBuf {
        self.root.join("upgrade")
    }

    /// Pods' volumes.
    pub fn storage(&self) -> PathBuf {
        self.root.join("storage")
    }

    pub fn encryption_settings(&self) -> PathBuf {
        self.credentials().join("encryption-config.json")
    }

    pub fn history(&self) -> PathBuf {
        self.logs().join("history.jsonl")
    }

    /// Exists once the datastore holds a cluster.
    pub fn bootstrapped_mark(&self) -> PathBuf {
        self.server().join("bootstrapped")
    }

    pub fn tls(&self) -> PathBuf {
        self.server().join("tls")
    }

    /// Kubeconfigs of the control plane.
    pub fn credentials(&self) -> PathBuf {
        self.server().join("cred")
    }

    pub fn databases(&self) -> PathBuf {
        self.server().join("db")
    }

    pub fn database(&self) -> PathBuf {
        self.databases().join("coracle.db")
    }

    pub fn etcd(&self) -> PathBuf {
        self.databases().join("etcd")
    }

    /// Tells commands how to reach the running server's datastore.
    pub fn datastore_access(&self) -> PathBuf {
        self.credentials().join("datastore.json")
    }

    pub fn egress_socket(&self) -> PathBuf {
        self.server().join("egress.sock")
    }

    pub fn datastore_socket(&self) -> PathBuf {
        self.server().join("datastore.sock")
    }

    pub fn agent(&self) -> PathBuf {
        self.root.join("agent")
    }

    pub fn images(&self) -> PathBuf {
        self.agent().join("images")
    }

    pub fn containerd(&self) -> PathBuf {
        self.agent().join("containerd")
    }

    /// Settings files that Coracle writes for the node's programs.
    pub fn agent_settings(&self) -> PathBuf {
        self.agent().join("etc")
    }

    /// Which pod holds which address. Pods end with the boot, so no address can leak in a power cut.
    pub fn pod_addresses() -> PathBuf {
        Path::new(RUN_DIR).join("ipam")
    }

    pub fn containerd_socket() -> PathBuf {
        Path::new(RUN_DIR).join("containerd/containerd.sock")
    }
}
