//! The settings of the etcd that servers run themselves, and of a recovery.

use crate::args::overrides;
use crate::values::Values;
use crate::{Error, Overrides, ServerAddress};

const RESERVED: &[(&str, &str)] = &[
    ("advertise-client-urls", "use --node-ip"),
    ("cert-file", "remove it"),
    ("client-cert-auth", "remove it"),
    ("config-file", "pass the file's settings as flags"),
    ("data-dir", "mount your disk at server/db in the data dir"),
    ("force-new-cluster", "use --cluster-reset"),
    ("initial-advertise-peer-urls", "use --node-ip"),
    ("initial-cluster", "use --server"),
    ("initial-cluster-", "use --server"),
    ("key-file", "remove it"),
    ("listen-client-urls", "use --node-ip"),
    ("listen-peer-urls", "use --node-ip"),
    ("name", "use --node-name"),
    ("peer-", "remove it"),
    ("trusted-ca-file", "put your CA in server/tls before the first start"),
    ("wal-dir", "mount your disk at server/db in the data dir"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct EtcdSettings {
    pub creates_cluster: bool,
    /// It takes precedence over `creates_cluster`, so that all servers can share the rest of their settings.
    pub join: Option<ServerAddress>,
    pub runs_member: bool,
    pub args: Overrides,
    pub exposes_metrics: bool,
}

impl EtcdSettings {
    pub(crate) fn from_values(values: &Values) -> Result<Self, Error> {
        let settings = Self {
            creates_cluster: values.switch("cluster-init")?,
            join: ServerAddress::from_values(values)?,
            runs_member: !values.turned_off("disable-etcd", &["etcd-arg"])?,
            args: overrides(values, "etcd-arg", RESERVED)?,
            exposes_metrics: values.switch("etcd-expose-metrics")?,
        };
        let (is_external, has_api) =
            (values.text("datastore-endpoint").is_some(), !values.switch("disable-apiserver")?);
        let (name, problem) = if is_external && settings.creates_cluster {
            ("cluster-init", "it would keep the cluster in etcd, and datastore-endpoint elsewhere; remove one of them")
        } else if !settings.runs_member && !is_external && settings.join.is_none() {
            ("disable-etcd", "this server would have no datastore; add --server or --datastore-endpoint")
        } else if !has_api && (is_external || !settings.runs_member) {
            ("disable-apiserver", "this server would run neither etcd nor the API; run `coracle agent` instead")
        } else if !has_api && !settings.creates_cluster && settings.join.is_none() {
            ("disable-apiserver", "no other server could use this one's SQLite; add --cluster-init or --server")
        } else {
            return Ok(settings);
        };
        Err(Error::at(&values.origin(&[name]), problem))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reset {
    /// Keep this member's data, and forget the other members.
    Alone,
    /// A snapshot's path, or its name.
    Restore(String),
}

impl Reset {
    pub(crate) fn from_values(values: &Values) -> Result<Option<Self>, Error> {
        const PATH: &str = "cluster-reset-restore-path";
        match (values.switch("cluster-reset")?, values.text(PATH)) {
            (true, snapshot) => Ok(Some(snapshot.map_or(Self::Alone, Self::Restore))),
            (false, None) => Ok(None),
            (false, Some(_)) => {
                Err(Error::at(&values.origin(&[PATH]), "a restore is part of a reset; add --cluster-reset"))
            }
        }
    }
}
