//! The checked settings of `coracle server`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use coracle_host::privileges;

use crate::args::{optional, overrides};
use crate::networks::{address, port, usable_address};
use crate::node::{NODE_ONLY, node};
use crate::values::Values;
use crate::{AddressSettings, Environment, Error, EtcdSettings, Given, Layout, NetworkSettings, NodeSettings};
use crate::{EncryptionSettings, Features, Overrides, Part, Reset, Secret, SnapshotSettings, names, security};

#[derive(Clone, Debug, PartialEq)]
pub struct ServerSettings {
    pub layout: Layout,
    pub token: Option<Secret>,
    pub agent_token: Option<Secret>,
    /// `None` is SQLite or etcd in the data dir.
    pub datastore: Option<DatastoreSettings>,
    pub etcd: EtcdSettings,
    pub snapshots: SnapshotSettings,
    /// Recover, and do not serve.
    pub reset: Option<Reset>,
    pub log: LogSettings,
    pub kubeconfig: KubeconfigSettings,
    pub network: NetworkSettings,
    pub control_plane: ControlPlaneSettings,
    /// `None` with `--disable-agent`.
    pub node: Option<NodeSettings>,
    pub addresses: AddressSettings,
    pub hostname: String,
    pub features: Features,
    pub certificate_lifetime: Duration,
    /// `None` if the user gives kube-apiserver a configuration of their own.
    pub encryption: Option<EncryptionSettings>,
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
    pub is_json: bool,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { debug: false, verbosity: 0, file: None, to_stderr: true, is_json: false }
    }
}

impl LogSettings {
    /// From flags alone, so that a mistake in the other settings can be logged.
    pub fn of_flags(given: &Given) -> Self {
        Self::from_values(&Values::of_flags(given)).unwrap_or_default()
    }

    pub(crate) fn from_values(values: &Values) -> Result<Self, Error> {
        let file = values.path("log")?;
        let is_json =
            |text: &str| ["text", "json"].contains(&text).then_some(text == "json").ok_or("choose text or json");
        Ok(Self {
            is_json: values.one("log-format", is_json)?.unwrap_or(false),
            debug: values.switch("debug")?,
            verbosity: values.one("v", |text| text.parse().map_err(|_| "write a number, such as 2"))?.unwrap_or(0),
            to_stderr: values.switch("alsologtostderr")? || file.is_none(),
            file,
        })
    }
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
    pub runs_api_server: bool,
    pub api_server: Overrides,
    /// `None` for a component that is turned off.
    pub controller_manager: Option<Overrides>,
    pub scheduler: Option<Overrides>,
}

/// The data dir, if the settings name one.
pub fn load_data_dir(given: &Given, environment: &Environment) -> Result<Option<PathBuf>, Error> {
    Values::load(given, environment)?.path("data-dir")
}

impl ServerSettings {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        Self::from_values(&Values::load(given, environment)?, environment)
    }

    pub(crate) fn from_values(values: &Values, environment: &Environment) -> Result<Self, Error> {
        values.refuse_unsupported()?;
        let features = Features::from_values(values)?;
        let network = NetworkSettings::from_values(values, features.runs(Part::Dns))?;
        let addresses = AddressSettings::from_values(values, |text| reachable_address(text, &network))?;
        let node = if values.turned_off("disable-agent", NODE_ONLY)? { None } else { Some(node(values, environment)?) };
        let control_plane = control_plane(values, &network, node.is_some())?;
        Ok(Self {
            certificate_lifetime: security::certificate_lifetime(values)?,
            encryption: EncryptionSettings::from_values(values, &control_plane.api_server)?,
            layout: Layout::from_values(values, environment)?,
            token: Secret::load(values, "token", "token-file")?,
            agent_token: Secret::load(values, "agent-token", "agent-token-file")?,
            datastore: datastore(values)?,
            etcd: EtcdSettings::from_values(values)?,
            snapshots: SnapshotSettings::from_values(values, environment)?,
            reset: Reset::from_values(values)?,
            log: LogSettings::from_values(values)?,
            kubeconfig: kubeconfig(values, environment)?,
            control_plane,
            hostname: environment.hostname.clone(),
            network,
            node,
            addresses,
            features,
        })
    }
}

/// An address at which pods can reach this machine.
fn reachable_address(text: &str, network: &NetworkSettings) -> Result<IpAddr, String> {
    let address = usable_address(text)?;
    match network.ranges().find(|range| range.contains(&address)) {
        Some(range) => Err(format!("it lies in the cluster's own range {range}; change cluster-cidr or service-cidr")),
        None => Ok(address),
    }
}

fn datastore(values: &Values) -> Result<Option<DatastoreSettings>, Error> {
    const FILES: [&str; 3] = ["datastore-cafile", "datastore-certfile", "datastore-keyfile"];
    let (ca, cert, key) = (values.path(FILES[0])?, values.path(FILES[1])?, values.path(FILES[2])?);
    match values.all("datastore-endpoint").last() {
        Some(value) => Ok(Some(DatastoreSettings { endpoint: Secret::of(value), ca, cert, key })),
        None if ca.or(cert).or(key).is_none() => Ok(None),
        None => {
            Err(Error::at(&values.origin(&FILES), "SQLite needs no TLS files; remove this, or set datastore-endpoint"))
        }
    }
}

impl KubeconfigSettings {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        kubeconfig(&Values::load(given, environment)?, environment)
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

fn control_plane(values: &Values, network: &NetworkSettings, has_node: bool) -> Result<ControlPlaneSettings, Error> {
    let listen_port = values.one("https-listen-port", port)?.unwrap_or(6443);
    let api_server_port = values
        .one("apiserver-port", port)?
        .or(values.one("lb-server-port", port)?)
        .unwrap_or(listen_port.saturating_add(1));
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
        runs_api_server: !values.switch("disable-apiserver")?,
        api_server: overrides(values, "kube-apiserver-arg", API_SERVER_RESERVED)?,
        controller_manager: optional(values, "disable-controller-manager", "kube-controller-manager-arg", &[])?,
        scheduler: optional(values, "disable-scheduler", "kube-scheduler-arg", &[])?,
    })
}
