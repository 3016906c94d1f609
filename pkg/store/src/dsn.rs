//! Where a datastore is, in the forms that k3s and kine accept. No error and no `Display` holds the password.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::{Url, form_urlencoded};

use crate::remote::Target;

const DEFAULT_DATABASE: &str = "kubernetes";
const POSTGRES_PARAMETERS: [&str; 12] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum DsnError {
    #[error("the datastore's address must start with sqlite://, postgres:// or mysql://; correct it")]
    UnknownScheme,
    #[error("the datastore's address cannot be read; write {0}")]
    Malformed(&'static str),
    #[error("the datastore's address has the parameter `{name}`, which Coracle cannot honour; {remedy}")]
    Parameter { name: String, remedy: &'static str },
    #[error("the datastore's TLS files are {0}; correct the flags")]
    TlsFiles(&'static str),
}

/// The files with which to reach a database server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Encrypt, but accept any certificate of the server's.
    pub skip_verify: bool,
}

impl TlsFiles {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone)]
pub struct Dsn(pub(crate) Location);

#[derive(Clone)]
pub(crate) enum Location {
    Sqlite(PathBuf),
    Remote(Box<Target>),
}

impl Dsn {
    pub fn sqlite(path: PathBuf) -> Self {
        Self(Location::Sqlite(path))
    }

    pub fn parse(text: &str, tls: &TlsFiles) -> Result<Self, DsnError> {
        if tls.cert.is_some() != tls.key.is_some() {
            return Err(DsnError::TlsFiles("incomplete, as a certificate and its key go together"));
        }
        let (scheme, rest) = text.trim().split_once("://").ok_or(DsnError::UnknownScheme)?;
        Ok(Self(match scheme.to_lowercase().as_str() {
            "sqlite" if !tls.is_empty() => return Err(DsnError::TlsFiles("of no use with SQLite")),
            "sqlite" => Location::Sqlite(sqlite(rest)?),
            "postgres" | "postgresql" => Location::Remote(Target::Postgres(postgres(rest, tls)?).into()),
            "mysql" => Location::Remote(Target::MySql(mysql(rest, tls)?).into()),
            _ => return Err(DsnError::UnknownScheme),
        }))
    }

    /// `None` for a database that several servers can share.
    pub fn file(&self) -> Option<&PathBuf> {
        match &self.0 {
            Location::Sqlite(path) => Some(path),
            Location::Remote(_) => None,
        }
    }
}

impl fmt::Display for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Location::Sqlite(path) => write!(f, "SQLite at {}", path.display()),
            Location::Remote(target) => target.fmt(f),
        }
    }
}

impl fmt::Debug for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn refuse<T>(name: &str, remedy: &'static str) -> Result<T, DsnError> {
    Err(DsnError::Parameter { name: name.to_owned(), remedy })
}

/// kine's parameters tune its driver. Those that ask for what this store does in any case are accepted.
fn sqlite(rest: &str) -> Result<PathBuf, DsnError> {
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match (&*name, value.to_lowercase().as_str()) {
            ("_journal" | "_journal_mode", "wal") | ("_sync" | "_synchronous", "full") | ("mode", "rwc") => {}
            ("cache" | "_busy_timeout" | "_txlock" | "_stmt_cache_size", _) => {}
            _ => return refuse(&name, "remove it"),
        }
    }
    if path.is_empty() { Err(DsnError::Malformed("sqlite:///path/to/file.db")) } else { Ok(path.into()) }
}

fn postgres(rest: &str, tls: &TlsFiles) -> Result<PgConnectOptions, DsnError> {
    let malformed = || {
        DsnError::Malformed(
            "postgres://user:password@host:5432/database, with %-escapes for any of @ / ? # % in the password",
        )
    };
    let rest = if rest.is_empty() { "postgres:postgres@localhost/" } else { rest };
    let url = Url::parse(&format!("postgres://{rest}")).map_err(|_| malformed())?;
    // An unescaped password would spill into these, and from there into messages.
    if url.fragment().is_some() || url.path().contains('@') || url.query_pairs().any(|(name, _)| name.contains('@')) {
        return Err(malformed());
    }
    if let Some((name, _)) = url.query_pairs().find(|(name, _)| !POSTGRES_PARAMETERS.contains(&&**name)) {
        return refuse(&name, "remove it, or pass a server setting as options=-c%20NAME%3DVALUE");
    }
    let mut options: PgConnectOptions = url.as_str().parse().map_err(|_| malformed())?;
    // As kine does, since it creates the database by an unquoted name.
    let database = options.get_database().unwrap_or(DEFAULT_DATABASE).to_lowercase();
    options = options.database(&database);
    if options.get_application_name().is_none() {
        options = options.application_name("coracle");
    }
    if !tls.is_empty() && !url.query_pairs().any(|(name, _)| name == "sslmode") {
        options = options.ssl_mode(if tls.skip_verify { PgSslMode::Require } else { PgSslMode::VerifyFull });
    }
    // As in PostgreSQL's own client, whoever names a CA means it to be used.
    let names_ca = tls.ca.is_some() || url.query_pairs().any(|(name, _)| name == "sslrootcert");
    if names_ca && !tls.skip_verify && matches!(options.get_ssl_mode(), PgSslMode::Require) {
        options = options.ssl_mode(PgSslMode::VerifyCa);
    }
    if let Some(ca) = &tls.ca {
        options = options.ssl_root_cert(ca);
    }
    if let Some((cert, key)) = tls.cert.as_ref().zip(tls.key.as_ref()) {
        options = options.ssl_client_cert(cert).ssl_client_key(key);
    }
    Ok(options)
}

/// The Go driver's `user:password@tcp(host:port)/database`, in which nothing is escaped, or else a URL.
fn mysql(rest: &str, tls: &TlsFiles) -> Result<MySqlConnectOptions, DsnError> {
    let malformed = || DsnError::Malformed("mysql://user:password@tcp(host:3306)/database");
    let bare = if tls.is_empty() { "root@unix(/var/run/mysqld/mysqld.sock)/" } else { "root@tcp(127.0.0.1)/" };
    let rest = if rest.is_empty() { bare } else { rest };
    let (credentials, place) = rest.rsplit_once('@').unwrap_or(("root", rest));
    let (place, query) = place.split_once('?').unwrap_or((place, ""));
    let (address, database) = place.rsplit_once('/').filter(|_| !place.ends_with(')')).unwrap_or((place, ""));
    let inside = |network: &str| address.strip_prefix(network)?.strip_prefix('(')?.strip_suffix(')');

    let mut options = MySqlConnectOptions::new();
    if let Some(path) = inside("unix") {
        options = options.socket(path);
    } else if !address.is_empty() {
        let url = Url::parse(&format!("mysql://{}", inside("tcp").unwrap_or(address))).map_err(|_| malformed())?;
        let host =
            url.host_str().filter(|host| !host.contains(['(', ')']) && url.path().is_empty()).ok_or_else(malformed)?;
        options = options.host(host.trim_matches(['[', ']'])).port(url.port().unwrap_or(3306));
    }
    let is_url = !address.is_empty() && !address.ends_with(')');
    let text =
        |text: &str| if is_url { percent_decode_str(text).decode_utf8_lossy().into_owned() } else { text.to_owned() };
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    options = options.username(&text(user)).database(if database.is_empty() { DEFAULT_DATABASE } else { database });
    if !password.is_empty() {
        options = options.password(&text(password));
    }

    options = options.ssl_mode(match tls {
        _ if tls.is_empty() => MySqlSslMode::Preferred,
        _ if tls.skip_verify => MySqlSslMode::Required,
        _ => MySqlSslMode::VerifyIdentity,
    });
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        options = match (&*name, &*value) {
            ("tls", "true") => options.ssl_mode(MySqlSslMode::VerifyIdentity),
            ("tls", "skip-verify") => options.ssl_mode(MySqlSslMode::Required),
            ("tls", "preferred") => options.ssl_mode(MySqlSslMode::Preferred),
            ("tls", "false") => options.ssl_mode(MySqlSslMode::Disabled),
            ("tls", _) => return refuse(&name, "set it to true, skip-verify, preferred or false"),
            ("allowCleartextPasswords", allowed) => options.enable_cleartext_plugin(allowed == "true"),
            // The store has no text and no times, so these make no difference to it.
            ("charset" | "collation" | "parseTime" | "loc", _) => options,
            _ => return refuse(&name, "remove it"),
        };
    }
    if let Some(ca) = &tls.ca {
        options = options.ssl_ca(ca);
    }
    if let Some((cert, key)) = tls.cert.as_ref().zip(tls.key.as_ref()) {
        options = options.ssl_client_cert(cert).ssl_client_key(key);
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use sqlx::ConnectOptions;

    use super::*;

    fn parse(text: &str) -> Result<Dsn, DsnError> {
        Dsn::parse(text, &TlsFiles::default())
    }

    #[test]
    fn the_forms_of_k3s_name_the_right_database() {
        for (text, expected) in [
            ("sqlite:///a/b.db?_journal=WAL&cache=shared", "SQLite at /a/b.db"),
            ("postgres://", "PostgreSQL at localhost:5432, database kubernetes"),
            ("postgresql://u:p@db:6/K3s?sslmode=disable", "PostgreSQL at db:6, database k3s"),
            ("mysql://", "MySQL at /var/run/mysqld/mysqld.sock, database kubernetes"),
            ("mysql://u:p@tcp(db:6)/K3s?tls=true", "MySQL at db:6, database K3s"),
            ("mysql://u:p@tcp([::1])", "MySQL at ::1:3306, database kubernetes"),
            ("mysql://u@unix(/run/my.sock)/k", "MySQL at /run/my.sock, database k"),
            ("mysql://u:p@db/k", "MySQL at db:3306, database k"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_mysql_password_is_literal_in_the_go_form_and_escaped_in_a_url() {
        let password = |text: &str| {
            let options = mysql(text, &TlsFiles::default()).unwrap();
            percent_decode_str(options.to_url_lossy().password().unwrap()).decode_utf8_lossy().into_owned()
        };
        assert_eq!(password("u:a@b/c?d:(e)%41@tcp(db)/k"), "a@b/c?d:(e)%41");
        assert_eq!(password("u:a%40b@db/k"), "a@b");
    }

    #[test]
    fn a_bad_address_is_refused_without_its_password() {
        for text in [
            "u:hunter2@db/k",
            "nats://u:hunter2@db",
            "postgres://u:hunter2@db:port/k",
            "postgres://u:12/hunter2@db/k",
            "postgres://u:12?hunter2@db/k",
            "postgres://u:hunter2@db/k?sslmode=always",
            "postgres://u:hunter2@db/k?pool=3",
            "mysql://u:hunter2@tcp(db/k",
            "mysql://u:hunter2@udp(db)/k",
            "sqlite:///a.db?_synchronous=off",
        ] {
            assert!(!parse(text).unwrap_err().to_string().contains("hunter2"), "{text}");
        }
    }
}
