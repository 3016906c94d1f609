//! The checked settings of `coracle server`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coracle_host::{kernel, privileges};

use crate::args::Override;
use crate::networks::{address, one_per_family, port};
use crate::values::{Value, Values};
use crate::{Error, Given, Layout, NetworkSettings, NodeName, Origin, Overrides, Taint, User, file, names};

/// What settings depend on, besides flags and files.
pub struct Environment {
    pub variables: BTreeMap<String, String>,
    pub user: User,
    pub hostname: String,
}

impl Environment {
    /// The prefixes of variables that hold settings, in order of precedence.
    pub const PREFIXES: [&str; 2] = ["CORACLE_", "K3S_"];

    pub fn load() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        };
        let home = std::env::home_dir().unwrap_or_else(|| "/".into());
        Self {
            variables: std::env::vars_os().map(text).collect(),
            user: if privileges::is_root() { User::Root } else { User::Other { home } },
            hostname: kernel::hostname(),
        }
    }

    pub(crate) fn find(&self, suffix: &str) -> Option<(String, &str)> {
        Self::PREFIXES.iter().map(|prefix| format!("{prefix}{suffix}")).find_map(|name| {
            let value = self.variables.get(&name).filter(|value| !value.is_empty())?;
            Some((name, value.as_str()))
        })
    }
}

/// A value that must stay out of logs and errors.
#[derive(Clone, PartialEq)]
pub struct Secret {
    text: String,
    pub origin: Origin,
}

impl Secret {
    pub fn expose(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServerSettings {
    pub layout: Layout,
    pub token: Option<Secret>,
    /// `None` is SQLite in the data dir.
    pub datastore: Option<DatastoreSettings>,
    pub log: LogSettings,
    pub kubeconfig: KubeconfigSettings,
    pub network: NetworkSettings,
    pub control_plane: ControlPlaneSettings,
    /// `None` with `--disable-agent`.
    pub node: Option<NodeSettings>,
    pub node_ips: Vec<IpAddr>,
    pub hostname: String,
    pub serves_dns: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DatastoreSettings {
    /// It may hold a password.
    pub endpoint: Secret,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LogSettings {
    pub debug: bool,
    pub verbosity: u8,
    pub file: Option<PathBuf>,
    pub to_stderr: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KubeconfigSettings {
    pub path: PathBuf,
    pub mode: u32,
    pub group: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ControlPlaneSettings {
    /// `None` is every address.
    pub bind_address: Option<IpAddr>,
    pub port: u16,
    pub api_server_port: u16,
    pub advertise_address: Option<IpAddr>,
    pub advertise_port: u16,
    pub tls_names: Vec<String>,
    pub api_server: Overrides,
    /// `None` for a component that is turned off.
    pub controller_manager: Option<Overrides>,
    pub scheduler: Option<Overrides>,
}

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
    pub resolv_conf: Option<PathBuf>,
    pub snapshotter: Option<Snapshotter>,
    pub pause_image: Option<String>,
    pub nonroot_devices: bool,
    pub protect_kernel_defaults: bool,
    pub kubelet: Overrides,
    /// `None` when it is turned off.
    pub kube_proxy: Option<Overrides>,
}

/// The data dir that a server started here without flags would use.
pub fn load_data_dir(environment: &Environment) -> Result<Option<PathBuf>, Error> {
    Values::load(&Given::default(), environment)?.path("data-dir")
}

impl ServerSettings {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        let values = &Values::load(given, environment)?;
        values.refuse_unsupported()?;
        let serves_dns = !values.list("disable", disabled_part)?.contains(&Part::Dns);
        let network = NetworkSettings::from_values(values, serves_dns)?;
        let node_ips = values.list("node-ip", |text| reachable_address(text, &network))?;
        one_per_family(values, "node-ip", &node_ips)?;
        let node = if values.turned_off("disable-agent", NODE_ONLY)? { None } else { Some(node(values, environment)?) };
        let log_file = values.path("log")?;
        Ok(Self {
            layout: Layout::new(values.path("data-dir")?.unwrap_or_else(|| environment.user.data_dir())),
            token: token(values)?,
            datastore: datastore(values)?,
            log: LogSettings {
                debug: values.switch("debug")?,
                verbosity: values.one("v", |text| text.parse().map_err(|_| "write a number, such as 2"))?.unwrap_or(0),
                to_stderr: values.switch("alsologtostderr")? || log_file.is_none(),
                file: log_file,
            },
            kubeconfig: kubeconfig(values, environment)?,
            control_plane: control_plane(values, &network, node.is_some())?,
            hostname: environment.hostname.clone(),
            network,
            node,
            node_ips,
            serves_dns,
        })
    }
}

#[rustfmt::skip]
const NODE_ONLY: &[&str] = &[
    "node-name", "with-node-id", "node-label", "node-taint", "resolv-conf", "snapshotter", "pause-image",
    "nonroot-devices", "protect-kernel-defaults", "kubelet-arg", "kube-proxy-arg",
];

#[derive(PartialEq)]
enum Part {
    Dns,
    /// Coracle does not run it in any case.
    NotBundled,
}

fn disabled_part(text: &str) -> Result<Part, &'static str> {
    match text {
        "coredns" | "dns" => Ok(Part::Dns),
        "traefik" | "ingress" | "servicelb" | "local-storage" | "metrics-server" | "metrics" | "runtimes" => {
            Ok(Part::NotBundled)
        }
        _ => Err("choose from coredns, traefik, servicelb, local-storage, metrics-server and runtimes"),
    }
}

/// An address at which pods can reach this machine.
fn reachable_address(text: &str, network: &NetworkSettings) -> Result<IpAddr, String> {
    let address = address(text)?;
    if address.is_loopback() || address.is_unspecified() || address.is_multicast() {
        return Err("pods could not reach it; use an address of one of this machine's network interfaces".into());
    }
    match network.ranges().find(|range| range.contains(&address)) {
        Some(range) => Err(format!("it lies in the cluster's own range {range}; change cluster-cidr or service-cidr")),
        None => Ok(address),
    }
}

fn token(values: &Values) -> Result<Option<Secret>, Error> {
    let (direct, indirect) = (values.all("token").last(), values.all("token-file").last());
    if let Some(Value { text, origin }) =
        direct.filter(|direct| indirect.is_none_or(|file| file.origin < direct.origin))
    {
        return Ok(Some(Secret { text: text.clone(), origin: origin.clone() }));
    }
    let Some(path) = values.path("token-file")? else { return Ok(None) };
    let origin = values.origin(&["token-file"]);
    match file::load_text(&path)?.as_deref().map(str::trim) {
        None | Some("") => {
            Err(Error::at(&origin, format!("{} is missing or empty; put the token in it", path.display())))
        }
        Some(text) => Ok(Some(Secret { text: text.to_owned(), origin })),
    }
}

fn datastore(values: &Values) -> Result<Option<DatastoreSettings>, Error> {
    const FILES: [&str; 3] = ["datastore-cafile", "datastore-certfile", "datastore-keyfile"];
    let (ca, cert, key) = (values.path(FILES[0])?, values.path(FILES[1])?, values.path(FILES[2])?);
    match values.all("datastore-endpoint").last() {
        Some(Value { text, origin }) => Ok(Some(DatastoreSettings {
            endpoint: Secret { text: text.clone(), origin: origin.clone() },
            ca,
            cert,
            key,
        })),
        None if ca.or(cert).or(key).is_none() => Ok(None),
        None => {
            Err(Error::at(&values.origin(&FILES), "SQLite needs no TLS files; remove this, or set datastore-endpoint"))
        }
    }
}

fn kubeconfig(values: &Values, environment: &Environment) -> Result<KubeconfigSettings, Error> {
    // Without the owner's bits it is probably decimal, as tools that rewrite YAML make 420 of 0644.
    let mode = |text: &str| {
        let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok();
        let sensible = |mode: &u32| *mode <= 0o777 && mode & 0o400 != 0 && (mode >> 1) & !(mode >> 2) & 0o111 == 0;
        mode.filter(sensible).ok_or("write an octal mode, such as 600, 640 or 644")
    };
    let group = |name: &str| privileges::find_group(name).ok_or("there is no such group; create it with groupadd");
    let path = values.path("write-kubeconfig")?.unwrap_or_else(|| environment.user.kubeconfig());
    // It is replaced by renaming, which must never happen to the likes of /dev/null.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        let problem =
            format!("{} is a link, a folder or a device; name a plain file for the kubeconfig", path.display());
        return Err(Error::at(&values.origin(&["write-kubeconfig"]), problem));
    }
    Ok(KubeconfigSettings {
        path,
        mode: values.one("write-kubeconfig-mode", mode)?.unwrap_or(0o600),
        group: values.one("write-kubeconfig-group", group)?,
    })
}

/// Flags of kube-apiserver that the listener in front of it depends on, each with what to use instead.
/// Changing the front proxy's header names, for one, would let callers choose their identity.
const API_SERVER_RESERVED: &[(&str, &str)] = &[
    ("advertise-address", "use --advertise-address"),
    ("bind-address", "use --bind-address"),
    ("client-ca-file", "put your CA in server/tls before the first start"),
    ("endpoint-reconciler-type", "remove it"),
    ("etcd-servers", "use --datastore-endpoint"),
    ("requestheader-", "remove it"),
    ("secure-port", "use --https-listen-port or --apiserver-port"),
    ("service-cluster-ip-range", "use --service-cidr"),
    ("tls-cert-file", "use --tls-san, or put your CA in server/tls before the first start"),
    ("tls-curve-preferences", "remove it"),
    ("tls-private-key-file", "use --tls-san"),
    ("tls-sni-cert-key", "use --tls-san"),
];

const KUBELET_RESERVED: &[(&str, &str)] = &[
    ("container-runtime-endpoint", "remove it"),
    ("hostname-override", "use --node-name"),
    ("root-dir", "mount your disk at /var/lib/kubelet"),
];

/// With a settings file, kube-proxy ignores its flags, and so its credentials.
const KUBE_PROXY_RESERVED: &[(&str, &str)] = &[("config", "pass the file's settings as flags")];

fn overrides(values: &Values, name: &str, reserved: &[(&str, &str)]) -> Result<Overrides, Error> {
    let parse = |text: &str| {
        let given = Override::parse(text)?;
        match reserved
            .iter()
            .find(|(flag, _)| given.flag == *flag || (flag.ends_with('-') && given.flag.starts_with(flag)))
        {
            Some((_, instead)) => Err(format!("Coracle must set this flag itself; {instead}")),
            None => Ok(given),
        }
    };
    values.list(name, parse).map(Overrides)
}

/// The flags of a component that can be turned off.
fn optional(values: &Values, switch: &str, args: &str, reserved: &[(&str, &str)]) -> Result<Option<Overrides>, Error> {
    if values.turned_off(switch, &[args])? { Ok(None) } else { overrides(values, args, reserved).map(Some) }
}

fn control_plane(values: &Values, network: &NetworkSettings, has_node: bool) -> Result<ControlPlaneSettings, Error> {
    let listen_port = values.one("https-listen-port", port)?.unwrap_or(6443);
    let api_server_port = values.one("apiserver-port", port)?.unwrap_or(listen_port.saturating_add(1));
    if api_server_port == listen_port {
        let origin = values.origin(&["apiserver-port", "https-listen-port"]);
        return Err(Error::at(&origin, "give https-listen-port and apiserver-port different ports"));
    }
    let bind_address = |text: &str| match address(text)? {
        address if address.is_unspecified() => Ok(None),
        _ if has_node => reachable_address(text, network).map(Some),
        address => Ok(Some(address)),
    };
    Ok(ControlPlaneSettings {
        bind_address: values.one("bind-address", bind_address)?.flatten(),
        port: listen_port,
        api_server_port,
        advertise_address: values.one("advertise-address", |text| reachable_address(text, network))?,
        advertise_port: values.one("advertise-port", port)?.unwrap_or(listen_port),
        tls_names: values.list("tls-san", names::certificate_name)?,
        api_server: overrides(values, "kube-apiserver-arg", API_SERVER_RESERVED)?,
        controller_manager: optional(values, "disable-controller-manager", "kube-controller-manager-arg", &[])?,
        scheduler: optional(values, "disable-scheduler", "kube-scheduler-arg", &[])?,
    })
}

fn node(values: &Values, environment: &Environment) -> Result<NodeSettings, Error> {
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
    Ok(NodeSettings {
        name,
        with_id: values.switch("with-node-id")?,
        labels: values.list("node-label", names::label)?,
        taints: values.list("node-taint", Taint::parse)?,
        resolv_conf,
        snapshotter: values.one("snapshotter", snapshotter)?,
        pause_image: values.all("pause-image").last().map(|value| value.text.clone()),
        nonroot_devices: values.switch("nonroot-devices")?,
        protect_kernel_defaults: values.switch("protect-kernel-defaults")?,
        kubelet: overrides(values, "kubelet-arg", KUBELET_RESERVED)?,
        kube_proxy: optional(values, "disable-kube-proxy", "kube-proxy-arg", KUBE_PROXY_RESERVED)?,
    })
}
