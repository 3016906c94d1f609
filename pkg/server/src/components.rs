//! The flags of the control plane's components.

use std::net::IpAddr;
use std::path::Path;

use coracle_config::{Args, Overrides, ServerSettings};
use coracle_pki::{ClusterSecrets, CredentialFiles, Role};

use crate::identities::*;
use crate::listener::{EXTRA_PREFIX, GROUP_HEADER, UID_HEADER, USER_HEADER};
use crate::{LeaderElection, Storage};

pub const CONTROLLER_MANAGER_PORT: u16 = 10257;
pub const SCHEDULER_PORT: u16 = 10259;

fn served_on_loopback(settings: &ServerSettings, port: u16, certificate: &str) -> Args {
    let serving = CredentialFiles::new(&settings.layout.tls(), certificate);
    let mut args = Args::default();
    args.set("bind-address", "127.0.0.1")
        .set("secure-port", port)
        .path("tls-cert-file", serving.cert)
        .path("tls-private-key-file", serving.key)
        .set("profiling", false)
        .set("v", settings.log.verbosity);
    args
}

/// `authentication_config` is the text of the user's file of that name, if any.
pub fn plan_api_server(
    settings: &ServerSettings,
    storage: &Storage,
    advertised: IpAddr,
    authentication_config: &str,
) -> Args {
    let (tls, network, user) = (settings.layout.tls(), &settings.network, &settings.control_plane.api_server);
    let [to_kubelets, to_extensions] =
        [CLIENT_API_SERVER, CLIENT_AGGREGATOR].map(|stem| CredentialFiles::new(&tls, stem));
    let issuer = format!("https://kubernetes.default.svc.{}", network.domain);
    let mut args = served_on_loopback(settings, settings.control_plane.api_server_port, SERVING_API_SERVER);
    args.set("etcd-servers", &storage.url)
        .set("advertise-address", advertised)
        .set("external-hostname", std::net::SocketAddr::new(advertised, settings.control_plane.advertise_port))
        // It would publish its loopback port. See `keep_api_endpoints`.
        .set("endpoint-reconciler-type", "none")
        // One caller's streams share a connection from the listener, so this must not be the tighter limit.
        .set("http2-max-streams-per-connection", 1000)
        // Otherwise an open watch holds up a stop for a minute.
        .set("shutdown-send-retry-after", true)
        .set("shutdown-watch-termination-grace-period", "1s")
        .join("service-cluster-ip-range", &network.services)
        .set("service-node-port-range", format!("{}-{}", network.node_ports.start(), network.node_ports.end()))
        .set("allow-privileged", true)
        .path("client-ca-file", tls.join(Role::Client.cert_file()))
        .set("service-account-issuer", &issuer)
        .path("service-account-key-file", tls.join(ClusterSecrets::SERVICE_PUBLIC_KEY))
        .path("service-account-signing-key-file", tls.join(ClusterSecrets::SERVICE_KEY))
        .path("kubelet-certificate-authority", tls.join(Role::Kubelet.cert_file()))
        .path("kubelet-client-certificate", to_kubelets.cert)
        .path("kubelet-client-key", to_kubelets.key)
        .set("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname")
        .path("requestheader-client-ca-file", tls.join(Role::FrontProxy.cert_file()))
        .join("requestheader-allowed-names", [LISTENER_USER, AGGREGATOR_USER])
        .set("requestheader-username-headers", USER_HEADER)
        .set("requestheader-uid-headers", UID_HEADER)
        .set("requestheader-group-headers", GROUP_HEADER)
        .set("requestheader-extra-headers-prefix", EXTRA_PREFIX)
        .path("proxy-client-cert-file", to_extensions.cert)
        .path("proxy-client-key-file", to_extensions.key)
        .set("enable-aggregator-routing", true);
    if let Some(file) = crate::egress::settings_file(settings) {
        args.path("egress-selector-config-file", file);
    }
    if settings.encryption.is_some() {
        args.path("encryption-provider-config", settings.layout.encryption_settings())
            .set("encryption-provider-config-automatic-reload", true);
    }
    if let Some(ca) = &storage.ca {
        args.path("etcd-cafile", ca);
    }
    if let Some((cert, key)) = &storage.identity {
        args.path("etcd-certfile", cert).path("etcd-keyfile", key);
    }
    // The structured files exclude the flags that they replace.
    if user.get("authorization-config").is_none() {
        args.set("authorization-mode", "Node,RBAC");
    }
    if !authentication_config.contains("anonymous:") && !authentication_config.contains("\"anonymous\"") {
        args.set("anonymous-auth", false);
    }
    args.apply(user);
    if storage.is_compacted_for_it {
        // Not zero, with which it would stop following the compactions of others.
        args.set("etcd-compaction-interval", "876000h");
    }
    // Asking for one more plugin must not lose this one. Only naming it among the disabled ones does.
    if !user.get("disable-admission-plugins").is_some_and(|list| list.split(',').any(|name| name == "NodeRestriction"))
    {
        args.add("enable-admission-plugins", "NodeRestriction");
    }
    args
}

fn connect(args: &mut Args, kubeconfig: &Path, election: LeaderElection) {
    args.path("kubeconfig", kubeconfig)
        .path("authentication-kubeconfig", kubeconfig)
        .path("authorization-kubeconfig", kubeconfig)
        .set("leader-elect", election == LeaderElection::On);
}

pub fn plan_controller_manager(
    settings: &ServerSettings,
    user: &Overrides,
    kubeconfig: &Path,
    election: LeaderElection,
) -> Args {
    let tls = settings.layout.tls();
    let mut args = served_on_loopback(settings, CONTROLLER_MANAGER_PORT, SERVING_CONTROLLER_MANAGER);
    connect(&mut args, kubeconfig, election);
    args.set("use-service-account-credentials", true)
        .path("service-account-private-key-file", tls.join(ClusterSecrets::SERVICE_KEY))
        .path("root-ca-file", tls.join(Role::Server.cert_file()))
        .set("allocate-node-cidrs", true)
        .join("cluster-cidr", &settings.network.pods)
        .join("service-cluster-ip-range", &settings.network.services)
        // The default, under /usr/libexec, would be created on the host.
        .path("flex-volume-plugin-dir", settings.layout.server().join("volume-plugins"));
    // No signer uses the server CA, so no approved request can pose as a server.
    for (signer, role) in
        [("kube-apiserver-client", Role::Client), ("kubelet-client", Role::Client), ("kubelet-serving", Role::Kubelet)]
    {
        args.path(&format!("cluster-signing-{signer}-cert-file"), tls.join(role.signer_file()))
            .path(&format!("cluster-signing-{signer}-key-file"), tls.join(role.key_file()));
    }
    args.apply(user);
    args
}

pub fn plan_scheduler(
    settings: &ServerSettings,
    user: &Overrides,
    kubeconfig: &Path,
    election: LeaderElection,
) -> Args {
    let mut args = served_on_loopback(settings, SCHEDULER_PORT, SERVING_SCHEDULER);
    connect(&mut args, kubeconfig, election);
    args.apply(user);
    args
}
