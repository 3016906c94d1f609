//! Where snapshots go, and when.

use std::path::PathBuf;
use std::time::Duration;

use croner::Cron;
use url::Url;

use crate::values::Values;
use crate::{Environment, Error, Given, Layout, Origin, Secret};

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    Cron(Box<Cron>),
    Every(Duration),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotSettings {
    pub dir: PathBuf,
    /// The start of the scheduled snapshots' names.
    pub name: String,
    /// The next part of each name, so that servers can share a bucket.
    pub node: String,
    pub schedule: Option<Schedule>,
    pub retention: usize,
    pub s3: Option<S3Settings>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct S3Settings {
    pub endpoint: Url,
    pub ca: Option<PathBuf>,
    pub skips_verification: bool,
    pub bucket: String,
    pub has_bucket_in_host: bool,
    /// Empty, or with a slash at its end.
    pub folder: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: Secret,
    pub session_token: Option<Secret>,
    pub retention: usize,
    pub timeout: Duration,
}

/// As Go writes it, such as `1h30m`, or in days.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    match text {
        "0" => Ok(Duration::ZERO),
        _ => humantime::parse_duration(text).map_err(|_| "write a number and a unit, such as 30s, 5m or 24h"),
    }
}

pub fn snapshot_name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let is_valid = is_plain && text.len() <= 128 && text.starts_with(|c: char| c.is_ascii_alphanumeric());
    is_valid.then(|| text.to_owned()).ok_or("use up to 128 letters, digits, `-`, `_` and `.`")
}

fn schedule(text: &str) -> Result<Schedule, &'static str> {
    match text.strip_prefix("@every ").map(|span| duration(span.trim())).transpose()? {
        Some(span) if span < Duration::from_secs(1) => Err("use a second or more"),
        Some(span) => Ok(Schedule::Every(span)),
        None => text
            .parse()
            .map(|cron| Schedule::Cron(Box::new(cron)))
            .map_err(|_| "write five cron fields, such as `0 */12 * * *`"),
    }
}

fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("write a number from 1 up")
}

impl SnapshotSettings {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        Self::from_values(&Values::load(given, environment)?, environment)
    }

    pub(crate) fn from_values(values: &Values, environment: &Environment) -> Result<Self, Error> {
        let retention = values.one("etcd-snapshot-retention", count)?.unwrap_or(5);
        let when = values.one("etcd-snapshot-schedule-cron", schedule)?.or_else(|| schedule("0 */12 * * *").ok());
        let node = values.text("node-name").unwrap_or_else(|| environment.hostname.clone());
        let default_dir = Layout::from_values(values, environment)?.databases().join("snapshots");
        Ok(Self {
            dir: values.path("etcd-snapshot-dir")?.unwrap_or(default_dir),
            name: values.one("etcd-snapshot-name", snapshot_name)?.unwrap_or_else(|| "etcd-snapshot".into()),
            node: snapshot_name(&node.to_lowercase()).unwrap_or_else(|_| "server".into()),
            schedule: if values.switch("etcd-disable-snapshots")? { None } else { when },
            retention,
            s3: values.switch("etcd-s3")?.then(|| s3(values, environment, retention)).transpose()?,
        })
    }
}

fn s3(values: &Values, environment: &Environment, retention: usize) -> Result<S3Settings, Error> {
    let missing = |name: &str| Error::at(&values.origin(&["etcd-s3"]), format!("S3 needs more settings; add {name}"));
    let secret = |name: &str, variable: &str| {
        let from_environment =
            || Some(Secret::new(environment.variables.get(variable)?, Origin::Variable(variable.into())));
        values.all(name).last().map(Secret::of).or_else(from_environment)
    };
    let scheme = if values.switch("etcd-s3-insecure")? { "http" } else { "https" };
    let host = values.text("etcd-s3-endpoint").unwrap_or_else(|| "s3.amazonaws.com".into());
    let endpoint = Url::parse(&if host.contains("://") { host } else { format!("{scheme}://{host}") }).ok();
    let endpoint = endpoint.filter(|url| url.scheme() == scheme && url.path() == "/" && !url.as_str().contains('@'));
    let problem = "this is not an S3 server's address; write HOST or HOST:PORT, and add etcd-s3-insecure for HTTP";
    let endpoint = endpoint.ok_or_else(|| Error::at(&values.origin(&["etcd-s3-endpoint"]), problem))?;
    let lookup = |text: &str| match text {
        "auto" => Ok(None),
        "dns" | "path" => Ok(Some(text == "dns")),
        _ => Err("choose path, dns or auto"),
    };
    let is_amazon = endpoint.host_str().is_some_and(|host| host.ends_with(".amazonaws.com"));
    let bucket = values.one("etcd-s3-bucket", snapshot_name)?.ok_or_else(|| missing("etcd-s3-bucket"))?;
    let folder = values.text("etcd-s3-folder").unwrap_or_default();
    Ok(S3Settings {
        endpoint,
        ca: values.path("etcd-s3-endpoint-ca")?,
        skips_verification: values.switch("etcd-s3-skip-ssl-verify")?,
        // A certificate's wildcard does not cover a name with dots.
        has_bucket_in_host: values
            .one("etcd-s3-bucket-lookup-type", lookup)?
            .flatten()
            .unwrap_or(is_amazon && !bucket.contains('.')),
        bucket,
        folder: folder.split('/').filter(|part| !["", "."].contains(part)).map(|part| format!("{part}/")).collect(),
        region: values.text("etcd-s3-region").unwrap_or_else(|| "us-east-1".into()),
        access_key: secret("etcd-s3-access-key", "AWS_ACCESS_KEY_ID")
            .ok_or_else(|| missing("etcd-s3-access-key"))?
            .expose()
            .into(),
        secret_key: secret("etcd-s3-secret-key", "AWS_SECRET_ACCESS_KEY")
            .ok_or_else(|| missing("etcd-s3-secret-key"))?,
        session_token: secret("etcd-s3-session-token", "AWS_SESSION_TOKEN"),
        retention: values.one("etcd-s3-retention", count)?.unwrap_or(retention),
        timeout: values.one("etcd-s3-timeout", duration)?.unwrap_or(Duration::from_secs(300)),
    })
}
