//! The settings of a node's container runtime.

use std::path::{Path, PathBuf};

use crate::values::Values;
use crate::{CONFIG_DIR, Error, Layout, Registries};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuntimeSettings {
    /// The socket of a runtime that the user runs, in place of ours.
    pub external: Option<PathBuf>,
    pub image_service: Option<PathBuf>,
    pub default_runtime: Option<String>,
    pub registries: Registries,
    /// A registry that has mirrors is never asked itself.
    pub uses_only_mirrors: bool,
}

/// These set up our own containerd.
const OWN_ONLY: [&str; 5] = ["default-runtime", "private-registry", "snapshotter", "pause-image", "nonroot-devices"];

fn socket(text: &str) -> Result<PathBuf, &'static str> {
    let path = Path::new(text.strip_prefix("unix://").unwrap_or(text));
    path.is_absolute().then(|| path.to_owned()).ok_or("write a socket, as in unix:///run/containerd/containerd.sock")
}

impl RuntimeSettings {
    pub(crate) fn from_values(values: &Values) -> Result<Self, Error> {
        let image_service = values.one("image-service-endpoint", socket)?;
        if let Some(external) = values.one("container-runtime-endpoint", socket)? {
            if let Some((name, value)) = OWN_ONLY.iter().find_map(|name| Some((name, values.all(name).first()?))) {
                let problem =
                    format!("`{name}` has no effect with `container-runtime-endpoint`; set it in that runtime");
                return Err(Error::at(&value.origin, problem));
            }
            return Ok(Self { external: Some(external), image_service, ..Self::default() });
        }
        let registries = match values.path("private-registry")? {
            Some(path) => Registries::load(&path)?.ok_or_else(|| {
                let problem = format!("there is no file {}; create it, or correct the path", path.display());
                Error::at(&values.origin(&["private-registry"]), problem)
            })?,
            None if coracle_host::privileges::is_root() => {
                Registries::load(&Path::new(CONFIG_DIR).join("registries.yaml"))?.unwrap_or_default()
            }
            // The file is root's alone, and only root can run a node.
            None => Registries::default(),
        };
        Ok(Self {
            external: None,
            image_service,
            default_runtime: values.text("default-runtime"),
            registries,
            uses_only_mirrors: values.switch("disable-default-registry-endpoint")?,
        })
    }

    /// Where the kubelet reaches the runtime.
    pub fn socket(&self) -> PathBuf {
        self.external.clone().unwrap_or_else(Layout::containerd_socket)
    }
}
