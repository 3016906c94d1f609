//! The settings of a node, on a server or an agent.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::args::{optional, overrides};
use crate::networks::{address, one_per_family};
use crate::values::Values;
use crate::{Environment, Error, NodeName, Origin, Overrides, RuntimeSettings, Taint, names};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Snapshotter {
    Overlay,
    Native,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSettings {
    pub name: NodeName,
    pub with_id: bool,
    pub labels: Vec<String>,
    pub taints: Vec<Taint>,
    pub external_ips: Vec<IpAddr>,
    /// Other nodes send pods' packets to `external_ips`.
    pub overlay_uses_external_ips: bool,
    pub resolv_conf: Option<PathBuf>,
    pub runtime: RuntimeSettings,
    pub snapshotter: Option<Snapshotter>,
    pub pause_image: Option<String>,
    pub nonroot_devices: bool,
    pub protect_kernel_defaults: bool,
    pub kubelet: Overrides,
    /// `None` when it is turned off.
    pub kube_proxy: Option<Overrides>,
}

/// What the user says about the machine's addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressSettings {
    pub ips: Vec<IpAddr>,
    /// The link that carries pods' packets to other nodes. Unless `ips` says otherwise, it gives the node's addresses.
    pub link: Option<String>,
}

impl AddressSettings {
    pub(crate) fn from_values(values: &Values, parse: impl Fn(&str) -> Result<IpAddr, String>) -> Result<Self, Error> {
        let ips = values.list("node-ip", parse)?;
        one_per_family(values, "node-ip", &ips)?;
        Ok(Self { ips, link: values.text("flannel-iface") })
    }
}

#[rustfmt::skip]
pub(crate) const NODE_ONLY: &[&str] = &[
    "node-name", "with-node-id", "node-label", "node-taint", "resolv-conf", "snapshotter", "pause-image",
    "nonroot-devices", "protect-kernel-defaults", "kubelet-arg", "kube-proxy-arg", "node-external-ip",
    "container-runtime-endpoint", "image-service-endpoint", "default-runtime", "private-registry",
];

const KUBELET_RESERVED: &[(&str, &str)] = &[
    ("container-runtime-endpoint", "use --container-runtime-endpoint"),
    ("hostname-override", "use --node-name"),
    ("root-dir", "mount your disk at /var/lib/kubelet"),
];

/// With a settings file, kube-proxy ignores its flags, and so its credentials.
const KUBE_PROXY_RESERVED: &[(&str, &str)] = &[("config", "pass the file's settings as flags")];

pub(crate) fn node(values: &Values, environment: &Environment) -> Result<NodeSettings, Error> {
    let name = match values.one("node-name", NodeName::parse)? {
        Some(name) => name,
        None => NodeName::parse(&environment.hostname).map_err(|rule| {
            let problem =
                format!("the host name `{}` cannot name a node; set this flag, and {rule}", environment.hostname);
            Error::at(&Origin::Flag("node-name"), problem)
        })?,
    };
    let snapshotter = |text: &str| match text {
        "overlayfs" => Ok(Snapshotter::Overlay),
        "native" => Ok(Snapshotter::Native),
        _ => Err("choose overlayfs or native"),
    };
    let resolv_conf = values.path("resolv-conf")?;
    // Cluster DNS reads it as nobody.
    let is_public = |path: &Path| {
        let allows = |path: &Path, bit: u32| path.metadata().is_ok_and(|found| found.mode() & bit != 0);
        allows(path, 0o004) && path.ancestors().skip(1).all(|dir| allows(dir, 0o001))
    };
    if let Some(path) = resolv_conf.as_ref().filter(|path| !is_public(path)) {
        let problem = format!("{} is missing, or not open to every user; correct the path or its mode", path.display());
        return Err(Error::at(&values.origin(&["resolv-conf"]), problem));
    }
    let external_ips = values.list("node-external-ip", address)?;
    one_per_family(values, "node-external-ip", &external_ips)?;
    Ok(NodeSettings {
        name,
        with_id: values.switch("with-node-id")?,
        labels: values.list("node-label", names::label)?,
        taints: values.list("node-taint", Taint::parse)?,
        external_ips,
        overlay_uses_external_ips: values.switch("flannel-external-ip")?,
        resolv_conf,
        runtime: RuntimeSettings::from_values(values)?,
        snapshotter: values.one("snapshotter", snapshotter)?,
        pause_image: values.all("pause-image").last().map(|value| value.text.clone()),
        nonroot_devices: values.switch("nonroot-devices")?,
        protect_kernel_defaults: values.switch("protect-kernel-defaults")?,
        kubelet: overrides(values, "kubelet-arg", KUBELET_RESERVED)?,
        kube_proxy: optional(values, "disable-kube-proxy", "kube-proxy-arg", KUBE_PROXY_RESERVED)?,
    })
}
