//! Every setting that Coracle knows by name. Flags, file keys and environment variables all come from this table.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Switch,
    Single,
    /// Repeatable, and each value may hold several, with commas between them.
    List,
    /// Repeatable, and commas are part of the value.
    Repeated,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub name: &'static str,
    pub shape: Shape,
    /// The value's placeholder in the help.
    pub value: &'static str,
    pub short: Option<char>,
    pub alias: Option<&'static str>,
    /// The variable's name without its `CORACLE_` or `K3S_`.
    pub env: Option<&'static str>,
    /// The help; for a refused setting, what to do instead.
    pub help: &'static str,
}

impl Setting {
    const fn new(name: &'static str, shape: Shape, value: &'static str, help: &'static str) -> Self {
        Self { name, shape, value, short: None, alias: None, env: None, help }
    }

    const fn short(self, short: char) -> Self {
        Self { short: Some(short), ..self }
    }

    const fn env(self, env: &'static str) -> Self {
        Self { env: Some(env), ..self }
    }
}

const fn switch(name: &'static str, help: &'static str) -> Setting {
    Setting::new(name, Shape::Switch, "BOOL", help)
}

const fn single(name: &'static str, value: &'static str, help: &'static str) -> Setting {
    Setting::new(name, Shape::Single, value, help)
}

const fn list(name: &'static str, value: &'static str, help: &'static str) -> Setting {
    Setting::new(name, Shape::List, value, help)
}

const fn passed_on(name: &'static str, help: &'static str) -> Setting {
    Setting::new(name, Shape::Repeated, "FLAG=VALUE", help)
}

/// The honoured settings, under their headings in the help.
#[rustfmt::skip]
pub const HONOURED: &[(&str, &[Setting])] = &[
    ("General", &[
        single("config", "FILE", "Settings file; FILE.d holds drop-ins [default: /etc/coracle/config.yaml]").short('c').env("CONFIG_FILE"),
        single("data-dir", "DIR", "Folder for all state [default: /var/lib/coracle, or ~/.coracle without root]").short('d').env("DATA_DIR"),
        single("token", "TOKEN", "Cluster token, which encrypts the cluster's keys [default: generated]").short('t').env("TOKEN"),
        single("token-file", "FILE", "File that holds the cluster token").env("TOKEN_FILE"),
    ]),
    ("Datastore", &[
        single("datastore-endpoint", "DSN", "postgres://, mysql://, sqlite://, or etcd's https:// addresses [default: SQLite in the data dir]").env("DATASTORE_ENDPOINT"),
        single("datastore-cafile", "FILE", "CA of the datastore's certificate").env("DATASTORE_CAFILE"),
        single("datastore-certfile", "FILE", "Client certificate for the datastore").env("DATASTORE_CERTFILE"),
        single("datastore-keyfile", "FILE", "Its key").env("DATASTORE_KEYFILE"),
    ]),
    ("Logging", &[
        switch("debug", "Log in detail, with every component's output").env("DEBUG"),
        single("v", "LEVEL", "Verbosity of the Kubernetes components [default: 0]").short('v'),
        single("log", "FILE", "Log to this file instead of standard error").short('l'),
        switch("alsologtostderr", "With --log, log to standard error too"),
    ]),
    ("Listener", &[
        single("bind-address", "IP", "Address of the HTTPS listener [default: all]"),
        single("https-listen-port", "PORT", "Port of the HTTPS listener [default: 6443]"),
        single("apiserver-port", "PORT", "Loopback port of kube-apiserver [default: the listener's plus one]"),
        single("advertise-address", "IP", "Address at which pods reach the API [default: the node's]"),
        single("advertise-port", "PORT", "Port at which pods reach the API [default: the listener's]"),
        list("tls-san", "NAME", "Further names and addresses for the listener's certificate"),
    ]),
    ("Kubeconfig", &[
        single("write-kubeconfig", "FILE", "Admin kubeconfig [default: /etc/coracle/kubeconfig.yaml, or ~/.kube/coracle.yaml without root]").short('o').env("KUBECONFIG_OUTPUT"),
        single("write-kubeconfig-mode", "MODE", "Its mode, in octal [default: 600]").env("KUBECONFIG_MODE"),
        single("write-kubeconfig-group", "GROUP", "Its group").env("KUBECONFIG_GROUP"),
    ]),
    ("Networks", &[
        list("cluster-cidr", "CIDR", "Pod addresses [default: 10.42.0.0/16]"),
        list("service-cidr", "CIDR", "Service addresses [default: 10.43.0.0/16]"),
        list("cluster-dns", "IP", "Address of the DNS Service [default: the tenth of the Service range]"),
        single("cluster-domain", "DOMAIN", "DNS domain of the cluster [default: cluster.local]"),
        single("service-node-port-range", "FROM-TO", "Ports for NodePort Services [default: 30000-32767]"),
        single("flannel-backend", "none", "Leave the pod network to a CNI plugin that you install"),
        single("resolv-conf", "FILE", "Name servers for names outside the cluster [default: the host's]").env("RESOLV_CONF"),
    ]),
    ("Node", &[
        single("node-name", "NAME", "Name of the node [default: the host name]").env("NODE_NAME"),
        switch("with-node-id", "Add a random, lasting suffix to the node's name"),
        list("node-ip", "IP", "Address of the node [default: that of the default route's interface]").short('i'),
        list("node-label", "KEY=VALUE", "Labels that the node registers with"),
        list("node-taint", "KEY=VALUE:EFFECT", "Taints that the node registers with"),
        single("snapshotter", "NAME", "overlayfs or native [default: overlayfs where it works]"),
        single("pause-image", "IMAGE", "Image for pod sandboxes [default: the bundled one]"),
        switch("nonroot-devices", "Give a container's devices to the user that it runs as"),
        switch("protect-kernel-defaults", "Fail where the kubelet would change a kernel setting"),
    ]),
    ("Components", &[
        list("disable", "NAME", "Do not run: coredns (or dns), traefik, servicelb, local-storage, metrics-server, runtimes"),
        switch("disable-agent", "Run the control plane without a node; needs no root"),
        switch("disable-scheduler", "Do not run kube-scheduler"),
        switch("disable-controller-manager", "Do not run kube-controller-manager"),
        switch("disable-kube-proxy", "Do not run kube-proxy"),
        switch("disable-cloud-controller", "Run no cloud controller (none is bundled)"),
        switch("disable-helm-controller", "Run no Helm controller (none is bundled)"),
        switch("disable-network-policy", "Enforce no NetworkPolicy (no enforcer is bundled)"),
        passed_on("kube-apiserver-arg", "Flag for kube-apiserver; FLAG+=VALUE adds to Coracle's value"),
        Setting { alias: Some("kube-controller-arg"), ..passed_on("kube-controller-manager-arg", "Flag for kube-controller-manager") },
        passed_on("kube-scheduler-arg", "Flag for kube-scheduler"),
        passed_on("kubelet-arg", "Flag for the kubelet"),
        passed_on("kube-proxy-arg", "Flag for kube-proxy"),
    ]),
];

/// Settings of k3s that Coracle cannot honour, as `(why and what instead, switches, others)`.
#[rustfmt::skip]
const REFUSED: &[(&str, &[&str], &[&str])] = &[
    ("this release runs a single node; remove it",
        &["cluster-init", "disable-apiserver", "disable-etcd", "disable-apiserver-lb", "flannel-external-ip", "embedded-registry"],
        &["server", "agent-token", "agent-token-file", "lb-server-port", "egress-selector-mode", "supervisor-port",
          "node-external-ip", "node-internal-dns", "node-external-dns", "vpn-auth", "vpn-auth-file"]),
    ("this release runs no etcd of its own, and takes no snapshots; remove it",
        &["cluster-reset", "kine-tls", "etcd-expose-metrics", "etcd-disable-snapshots", "etcd-snapshot-compress", "etcd-s3",
          "etcd-s3-skip-ssl-verify", "etcd-s3-insecure"],
        &["cluster-reset-restore-path",
          "etcd-arg", "etcd-snapshot-name", "etcd-snapshot-schedule-cron", "etcd-snapshot-retention", "etcd-snapshot-dir",
          "etcd-snapshot-reconcile-interval", "etcd-s3-endpoint", "etcd-s3-region", "etcd-s3-timeout", "etcd-s3-retention",
          "etcd-s3-access-key", "etcd-s3-secret-key", "etcd-s3-session-token", "etcd-s3-bucket", "etcd-s3-folder",
          "etcd-s3-endpoint-ca", "etcd-s3-proxy", "etcd-s3-config-secret", "etcd-s3-bucket-lookup-type"]),
    ("the pod network is not flannel; choose the node's address with --node-ip",
        &["flannel-ipv6-masq"],
        &["flannel-iface", "flannel-conf", "flannel-cni-conf"]),
    ("Coracle runs its own containerd; change it with a .toml file in agent/etc/containerd/config.d in the data dir",
        &["docker", "selinux", "disable-default-registry-endpoint"],
        &["container-runtime-endpoint", "image-service-endpoint", "default-runtime", "private-registry",
          "airgap-extra-registry", "system-default-registry"]),
    ("pass it with --kubelet-arg",
        &[],
        &["image-credential-provider-bin-dir", "image-credential-provider-config"]),
    ("use --kube-apiserver-arg encryption-provider-config=FILE",
        &["secrets-encryption"],
        &["secrets-encryption-provider"]),
    ("pass it to the component concerned, as in --kubelet-arg",
        &["enable-pprof"],
        &["vmodule"]),
    ("a node needs root; a control plane alone (--disable-agent) does not",
        &["rootless"],
        &[]),
    ("Coracle has no such part; remove it",
        &["prefer-bundled-bin", "supervisor-metrics", "tls-san-security"],
        &["apiserver-bind-address", "servicelb-namespace", "default-local-storage-path", "helm-job-image",
          "helm-controller-arg", "kube-cloud-controller-manager-arg", "kube-cloud-controller-arg"]),
];

/// The refused settings that k3s also reads from the environment.
const REFUSED_ENV: &[(&str, &str)] = &[
    ("server", "URL"),
    ("agent-token", "AGENT_TOKEN"),
    ("agent-token-file", "AGENT_TOKEN_FILE"),
    ("cluster-init", "CLUSTER_INIT"),
    ("cluster-reset", "CLUSTER_RESET"),
    ("lb-server-port", "LB_SERVER_PORT"),
    ("selinux", "SELINUX"),
    ("system-default-registry", "SYSTEM_DEFAULT_REGISTRY"),
    ("vpn-auth", "VPN_AUTH"),
    ("vpn-auth-file", "VPN_AUTH_FILE"),
];

pub fn refused() -> impl Iterator<Item = Setting> {
    REFUSED.iter().flat_map(|&(help, switches, others)| {
        let shaped = |names: &'static [&'static str], shape| names.iter().map(move |&name| (name, shape));
        shaped(switches, Shape::Switch).chain(shaped(others, Shape::Repeated)).map(move |(name, shape)| Setting {
            short: (name == "server").then_some('s'),
            env: REFUSED_ENV.iter().find(|(setting, _)| *setting == name).map(|&(_, env)| env),
            ..Setting::new(name, shape, "VALUE", help)
        })
    })
}

pub fn all() -> impl Iterator<Item = Setting> {
    HONOURED.iter().flat_map(|(_, settings)| settings.iter().copied()).chain(refused())
}

/// The setting that a file's key names, or advice on what was meant.
pub fn find(key: &str) -> Result<Setting, String> {
    let is_short = |setting: &Setting| setting.short.is_some_and(|short| key == short.to_string());
    if let Some(setting) = all().find(|setting| setting.name == key || setting.alias == Some(key) || is_short(setting))
    {
        return Ok(setting);
    }
    let plain = key.trim_start_matches('-').to_lowercase().replace('_', "-");
    let nearest = all().map(|setting| (strsim::damerau_levenshtein(&plain, setting.name), setting.name)).min();
    // Whatever follows a space or an equals sign is probably a value, and may be a secret.
    let shown = key.split([' ', '=', ':']).next().unwrap_or_default();
    Err(match nearest.filter(|&(distance, _)| distance <= 1 + plain.len() / 4) {
        Some((_, name)) => format!("unknown setting `{shown}`; did you mean `{name}`?"),
        None => format!("unknown setting `{shown}`; `coracle server --help` lists the settings"),
    })
}
