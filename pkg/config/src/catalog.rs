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

    const fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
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

pub const SNAPSHOTS: &str = "Snapshots";

/// Whether `coracle agent` takes this honoured setting.
pub fn is_for_agents(heading: &str, name: &str) -> bool {
    let others = ["server", "lb-server-port", "resolv-conf", "kubelet-arg", "kube-proxy-arg", "disable-kube-proxy"];
    ["General", "Logging", "Node"].contains(&heading) || others.contains(&name)
}

pub fn honoured() -> impl Iterator<Item = (&'static str, Setting)> {
    HONOURED.iter().flat_map(|&(heading, settings)| settings.iter().map(move |&setting| (heading, setting)))
}

/// The honoured settings, under their headings in the help.
#[rustfmt::skip]
const HONOURED: &[(&str, &[Setting])] = &[
    ("General", &[
        single("config", "FILE", "Settings file; FILE.d holds drop-ins [default: /etc/coracle/config.yaml]").short('c').env("CONFIG_FILE"),
        single("data-dir", "DIR", "Folder for all state [default: /var/lib/coracle, or ~/.coracle without root]").short('d').env("DATA_DIR"),
        single("token", "TOKEN", "Token to join with. A server's encrypts the cluster's keys [default for a new cluster: generated]").short('t').env("TOKEN"),
        single("token-file", "FILE", "File that holds the token").env("TOKEN_FILE"),
    ]),
    ("Cluster", &[
        single("server", "URL", "Server to join, such as https://192.0.2.10:6443").short('s').env("URL"),
        single("agent-token", "TOKEN", "Token with which agents join [default: generated]").env("AGENT_TOKEN"),
        single("agent-token-file", "FILE", "File that holds the agent token").env("AGENT_TOKEN_FILE"),
        single("lb-server-port", "PORT", "Loopback port at which the node reaches the servers [default: 6444]").env("LB_SERVER_PORT"),
        switch("cluster-init", "Keep the cluster in etcd, which further servers can join").env("CLUSTER_INIT"),
        switch("cluster-reset", "Become the only server, or restore a snapshot, and exit").env("CLUSTER_RESET"),
        single("cluster-reset-restore-path", "FILE", "The snapshot to restore: a path, or a name that `snapshot ls` shows"),
        passed_on("etcd-arg", "Flag for etcd"),
        switch("etcd-expose-metrics", "Serve etcd's metrics on port 2381 of the node's address, without TLS"),
    ]),
    (SNAPSHOTS, &[
        switch("etcd-disable-snapshots", "Take no scheduled snapshots"),
        single("etcd-snapshot-schedule-cron", "CRON", "When to take them, in UTC, or `@every 6h` [default: 0 */12 * * *]"),
        single("etcd-snapshot-name", "NAME", "Start of their names [default: etcd-snapshot]"),
        single("etcd-snapshot-retention", "COUNT", "How many of one name to keep [default: 5]").alias("snapshot-retention"),
        single("etcd-snapshot-dir", "DIR", "Their folder [default: server/db/snapshots in the data dir]").alias("dir"),
        switch("etcd-snapshot-compress", "Compress them (they always are)").alias("snapshot-compress"),
        switch("etcd-s3", "Keep them in an S3 bucket too").alias("s3"),
        single("etcd-s3-endpoint", "HOST", "S3 server [default: s3.amazonaws.com]").alias("s3-endpoint"),
        single("etcd-s3-endpoint-ca", "FILE", "CA of its certificate [default: the system's]").alias("s3-endpoint-ca"),
        switch("etcd-s3-skip-ssl-verify", "Accept any certificate").alias("s3-skip-ssl-verify"),
        switch("etcd-s3-insecure", "Use no TLS").alias("s3-insecure"),
        single("etcd-s3-bucket", "NAME", "The bucket, which must exist").alias("s3-bucket"),
        single("etcd-s3-bucket-lookup-type", "TYPE", "path, dns or auto [default: auto]").alias("s3-bucket-lookup-type"),
        single("etcd-s3-folder", "PATH", "Folder in the bucket").alias("s3-folder"),
        single("etcd-s3-region", "NAME", "[default: us-east-1]").alias("s3-region"),
        single("etcd-s3-access-key", "KEY", "[default: $AWS_ACCESS_KEY_ID]").alias("s3-access-key").env("S3_ACCESS_KEY"),
        single("etcd-s3-secret-key", "KEY", "[default: $AWS_SECRET_ACCESS_KEY]").alias("s3-secret-key").env("S3_SECRET_KEY"),
        single("etcd-s3-session-token", "TOKEN", "[default: $AWS_SESSION_TOKEN]").alias("s3-session-token").env("S3_SESSION_TOKEN"),
        single("etcd-s3-retention", "COUNT", "How many of one name to keep there [default: as on disk]").alias("s3-retention"),
        single("etcd-s3-timeout", "DURATION", "Limit on one request [default: 5m]").alias("s3-timeout"),
    ]),
    ("Datastore", &[
        single("datastore-endpoint", "DSN", "postgres://, mysql://, sqlite://, or etcd's https:// addresses [default: SQLite in the data dir]").env("DATASTORE_ENDPOINT"),
        single("datastore-cafile", "FILE", "CA of the datastore's certificate").env("DATASTORE_CAFILE"),
        single("datastore-certfile", "FILE", "Client certificate for the datastore").env("DATASTORE_CERTFILE"),
        single("datastore-keyfile", "FILE", "Its key").env("DATASTORE_KEYFILE"),
    ]),
    ("Security", &[
        single("certificate-lifetime", "DURATION", "How long certificates last; they are renewed after two thirds of it [default: 365d]"),
        switch("secrets-encryption", "Encrypt Secrets in the datastore"),
        single("secrets-encryption-provider", "NAME", "Cipher of new keys: secretbox or aescbc [default: secretbox]"),
        switch("supervisor-metrics", "Serve Coracle's metrics at /v1-coracle/metrics (they always are)"),
    ]),
    ("Logging", &[
        single("log-format", "FORMAT", "text or json [default: text]").env("LOG_FORMAT"),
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
        single("flannel-backend", "KIND", "Pod network between nodes: vxlan, host-gw, wireguard-native, or none for a CNI plugin of yours [default: vxlan]"),
        switch("flannel-ipv6-masq", "Masquerade pods' IPv6 packets (they always are)"),
        single("resolv-conf", "FILE", "Name servers for names outside the cluster [default: the host's]").env("RESOLV_CONF"),
    ]),
    ("Node", &[
        single("node-name", "NAME", "Name of the node [default: the host name]").env("NODE_NAME"),
        switch("with-node-id", "Add a random, lasting suffix to the node's name"),
        list("node-ip", "IP", "Address of the node [default: that of the default route's interface]").short('i'),
        list("node-external-ip", "IP", "Address at which others reach the node, if it is behind NAT"),
        single("flannel-iface", "LINK", "Network interface for the pod network [default: that of the node's address]"),
        switch("flannel-external-ip", "Have other nodes send pods' packets to this node's external address"),
        list("node-label", "KEY=VALUE", "Labels that the node registers with"),
        list("node-taint", "KEY=VALUE:EFFECT", "Taints that the node registers with"),
        single("private-registry", "FILE", "Registries' mirrors, credentials and TLS [default: /etc/coracle/registries.yaml]"),
        switch("disable-default-registry-endpoint", "Never ask a registry itself if it has mirrors"),
        single("default-runtime", "NAME", "Runtime of pods that name no RuntimeClass [default: runc]"),
        single("container-runtime-endpoint", "SOCKET", "Use this container runtime, and run no containerd"),
        single("image-service-endpoint", "SOCKET", "Use this image service [default: the runtime's]"),
        single("snapshotter", "NAME", "overlayfs or native [default: overlayfs where it works]"),
        single("pause-image", "IMAGE", "Image for pod sandboxes [default: the bundled one]"),
        switch("nonroot-devices", "Give a container's devices to the user that it runs as"),
        switch("protect-kernel-defaults", "Fail where the kubelet would change a kernel setting"),
    ]),
    ("Components", &[
        list("disable", "NAME", "Do not run: coredns (or dns), traefik (or ingress), servicelb, local-storage, metrics-server (or metrics), runtimes, or an add-on"),
        single("default-local-storage-path", "DIR", "Folder for volumes on every node [default: storage in its data dir]"),
        switch("disable-agent", "Run the control plane without a node; needs no root"),
        switch("disable-etcd", "Run no etcd member, and use those of the servers that --server leads to"),
        switch("disable-apiserver", "Run no kube-apiserver, and use those of the other servers"),
        switch("disable-scheduler", "Do not run kube-scheduler"),
        switch("disable-controller-manager", "Do not run kube-controller-manager"),
        switch("disable-kube-proxy", "Do not run kube-proxy; a server's choice holds for its agents"),
        switch("disable-cloud-controller", "Run no cloud controller (none is bundled)"),
        switch("disable-helm-controller", "Do not install HelmCharts"),
        switch("disable-network-policy", "Enforce no NetworkPolicy"),
        passed_on("kube-apiserver-arg", "Flag for kube-apiserver; FLAG+=VALUE adds to Coracle's value"),
        passed_on("kube-controller-manager-arg", "Flag for kube-controller-manager").alias("kube-controller-arg"),
        passed_on("kube-scheduler-arg", "Flag for kube-scheduler"),
        passed_on("kubelet-arg", "Flag for the kubelet"),
        passed_on("kube-proxy-arg", "Flag for kube-proxy"),
    ]),
];

/// Settings of k3s that Coracle cannot honour, as `(why and what instead, switches, others)`.
#[rustfmt::skip]
const REFUSED: &[(&str, &[&str], &[&str])] = &[
    ("agents always balance across the servers, and tunnel to them through the listener's port; remove it",
        &["disable-apiserver-lb"],
        &["egress-selector-mode", "supervisor-port"]),
    ("give the S3 settings in the settings file, with a server that can be reached directly",
        &[],
        &["etcd-s3-proxy", "etcd-s3-config-secret"]),
    ("the pod network is not flannel; use --flannel-backend none, and install a CNI plugin",
        &[],
        &["flannel-conf", "flannel-cni-conf"]),
    ("Coracle runs its own containerd; change it with a .toml file in agent/etc/containerd/config.d in the data dir",
        &["selinux"],
        &["airgap-extra-registry", "system-default-registry"]),
    ("Coracle does not talk to Docker; run cri-dockerd, and give its socket to --container-runtime-endpoint",
        &["docker"],
        &[]),
    ("pass it with --kubelet-arg",
        &[],
        &["image-credential-provider-bin-dir", "image-credential-provider-config"]),
    ("pass it to the component concerned, as in --kubelet-arg",
        &["enable-pprof"],
        &["vmodule"]),
    ("a node needs root; a control plane alone (--disable-agent) does not",
        &["rootless"],
        &[]),
    ("Coracle has no such part; remove it",
        &["prefer-bundled-bin", "tls-san-security", "embedded-registry", "kine-tls"],
        &["apiserver-bind-address", "servicelb-namespace", "helm-job-image",
          "helm-controller-arg", "kube-cloud-controller-manager-arg", "kube-cloud-controller-arg",
          "node-internal-dns", "node-external-dns", "vpn-auth", "vpn-auth-file", "etcd-snapshot-reconcile-interval"]),
];

/// The refused settings that k3s also reads from the environment.
const REFUSED_ENV: &[(&str, &str)] = &[
    ("selinux", "SELINUX"),
    ("system-default-registry", "SYSTEM_DEFAULT_REGISTRY"),
    ("vpn-auth", "VPN_AUTH"),
    ("vpn-auth-file", "VPN_AUTH_FILE"),
];

pub fn refused() -> impl Iterator<Item = Setting> {
    REFUSED.iter().flat_map(|&(help, switches, others)| {
        let shaped = |names: &'static [&'static str], shape| names.iter().map(move |&name| (name, shape));
        shaped(switches, Shape::Switch).chain(shaped(others, Shape::Repeated)).map(move |(name, shape)| Setting {
            env: REFUSED_ENV.iter().find(|(setting, _)| *setting == name).map(|&(_, env)| env),
            ..Setting::new(name, shape, "VALUE", help)
        })
    })
}

pub fn all() -> impl Iterator<Item = Setting> {
    honoured().map(|(_, setting)| setting).chain(refused())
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
