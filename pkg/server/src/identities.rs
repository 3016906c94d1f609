//! Who each part of the control plane is.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use coracle_config::ServerSettings;
use coracle_host::files::{self, Access};
use coracle_join::protocol::PerIdentity;
use coracle_pki::{Authorities, Credential, CredentialFiles, Kubeconfig, KubeconfigIssuer, OffsetDateTime, Profile};
use coracle_pki::{Holder, Role, render_kubeconfig};

use crate::{Error, api_server_address};

pub const DNS_USER: &str = "system:coracle-dns";
pub const CONTROLLER_USER: &str = "system:coracle-controller";
/// kube-apiserver, when it calls a kubelet.
pub const API_SERVER_USER: &str = "system:kube-apiserver";
pub const LISTENER_USER: &str = "system:coracle-listener";
/// kube-apiserver, when it calls an aggregated API.
pub const AGGREGATOR_USER: &str = "system:auth-proxy";

const SERVING_LISTENER: &str = "serving-coracle";
pub const SERVING_API_SERVER: &str = "serving-kube-apiserver";
pub const SERVING_CONTROLLER_MANAGER: &str = "serving-kube-controller-manager";
pub const SERVING_SCHEDULER: &str = "serving-kube-scheduler";
pub const CLIENT_API_SERVER: &str = "client-kube-apiserver";
pub const CLIENT_AGGREGATOR: &str = "client-auth-proxy";

pub fn node_user(name: &str) -> String {
    format!("system:node:{name}")
}

/// What a node's certificates say.
pub fn node_identities(name: &str, addresses: &[IpAddr]) -> PerIdentity<Profile> {
    PerIdentity {
        kubelet: Profile::client(&node_user(name), Some("system:nodes")),
        kube_proxy: Profile::client("system:kube-proxy", None),
        dns: Profile::client(DNS_USER, None),
        serving: Profile::server(name, addresses.iter().map(ToString::to_string).chain([name.to_owned()])),
    }
}

pub struct Identities {
    /// Coracle's own reconcilers.
    pub controller: Kubeconfig,
    pub(crate) controller_manager: Kubeconfig,
    pub(crate) scheduler: Kubeconfig,
    /// Used to grant the others their roles, to rewrite Secrets under a new key, and by the built-in parts.
    pub admin: Kubeconfig,
    pub(crate) listener: Holder,
    /// Lets the listener vouch for callers. It exists only in memory.
    pub(crate) front_proxy: Credential,
}

impl Identities {
    /// Issues what is missing or stale, and writes the admin's kubeconfig. `names` are this machine's.
    pub fn ensure(
        settings: &ServerSettings,
        authorities: &Authorities,
        names: Vec<String>,
        now: OffsetDateTime,
    ) -> Result<Self, Error> {
        let (tls, credentials) = (settings.layout.tls(), settings.layout.credentials());
        files::ensure_dir(&credentials, 0o700)?;
        let issue =
            |role, stem, profile| authorities.get(role).ensure_issued(&CredentialFiles::new(&tls, stem), &profile, now);
        issue(Role::Server, SERVING_API_SERVER, Profile::server("kube-apiserver", []))?;
        issue(Role::Server, SERVING_CONTROLLER_MANAGER, Profile::server("kube-controller-manager", []))?;
        issue(Role::Server, SERVING_SCHEDULER, Profile::server("kube-scheduler", []))?;
        issue(Role::Client, CLIENT_API_SERVER, Profile::client(API_SERVER_USER, None))?;
        issue(Role::FrontProxy, CLIENT_AGGREGATOR, Profile::client(AGGREGATOR_USER, None))?;

        let server = api_server_address(settings);
        let issuer = KubeconfigIssuer { authorities, server, certificates: &tls, kubeconfigs: &credentials, now };
        let admin = Profile::client("system:admin", Some("system:masters"));
        let identities = Self {
            controller: issuer.ensure("coracle", &Profile::client(CONTROLLER_USER, None))?,
            controller_manager: issuer
                .ensure("controller", &Profile::client("system:kube-controller-manager", None))?,
            scheduler: issuer.ensure("scheduler", &Profile::client("system:kube-scheduler", None))?,
            admin: issuer.ensure("admin", &admin)?,
            listener: Holder {
                key: issue(
                    Role::Server,
                    SERVING_LISTENER,
                    Profile::server("coracle", listener_names(settings, names)),
                )?
                .key,
                cert: CredentialFiles::new(&tls, SERVING_LISTENER).cert,
            },
            front_proxy: authorities.get(Role::FrontProxy).issue(&Profile::client(LISTENER_USER, None), now)?,
        };
        ensure_user_kubeconfig(settings, authorities, &issue(Role::Client, "client-admin", admin)?)?;
        Ok(identities)
    }
}

fn listener_names(settings: &ServerSettings, machine: Vec<String>) -> Vec<String> {
    let (control_plane, network) = (&settings.control_plane, &settings.network);
    let service = ["", ".default", ".default.svc", &format!(".default.svc.{}", network.domain)]
        .map(|end| format!("kubernetes{end}"));
    let addresses =
        network.api_addresses().into_iter().chain(control_plane.bind_address).chain(control_plane.advertise_address);
    let addresses = addresses.map(|address| address.to_string());
    service.into_iter().chain(addresses).chain(machine).chain(control_plane.tls_names.iter().cloned()).collect()
}

fn ensure_user_kubeconfig(
    settings: &ServerSettings,
    authorities: &Authorities,
    admin: &Credential,
) -> Result<(), Error> {
    let host = settings.control_plane.bind_address.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
    let server = SocketAddr::new(host, settings.control_plane.port);
    let server = if settings.control_plane.runs_api_server { server } else { api_server_address(settings) };
    let text = render_kubeconfig(server, authorities.get(Role::Server).pem(), admin);
    // An existing file keeps its owner, which is how a user without root is given one. That holds only in a folder of
    // the user's own: in a shared one, anybody could have planted the file.
    let path = &settings.kubeconfig.path;
    let folder_owner = path.parent().and_then(|dir| fs::metadata(dir).ok()).map(|dir| dir.uid());
    let owner = fs::symlink_metadata(path).ok().map(|file| file.uid()).filter(|&owner| Some(owner) == folder_owner);
    let access = Access { mode: settings.kubeconfig.mode, owner, group: settings.kubeconfig.group };
    Ok(files::ensure_file(path, text.as_bytes(), access)?)
}
