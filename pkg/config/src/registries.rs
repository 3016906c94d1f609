//! k3s's `registries.yaml`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;
use url::Url;

use crate::{Error, Origin, file, yaml};

/// Stands for every registry that has no entry of its own.
pub const ANY_REGISTRY: &str = "*";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Registries {
    /// For each registry, the endpoints to try in order. None is listed twice.
    pub mirrors: BTreeMap<String, Vec<Url>>,
    /// These two are by `HOST[:PORT]` of the server that is contacted.
    pub logins: BTreeMap<String, RegistryLogin>,
    pub tls: BTreeMap<String, RegistryTls>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RegistryLogin {
    pub username: Option<String>,
    pub password: Option<String>,
    pub auth: Option<String>,
    #[serde(alias = "identitytoken", alias = "token")]
    pub identity_token: Option<String>,
}

impl fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RegistryLogin")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RegistryTls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

/// An entry may be a bare name.
type Section<T> = Option<BTreeMap<String, Spanned<Option<T>>>>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    mirrors: Section<Mirror>,
    configs: Section<Config>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mirror {
    #[serde(alias = "endpoints")]
    endpoint: Option<Vec<Spanned<String>>>,
    rewrite: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    auth: Option<RegistryLogin>,
    tls: Option<RegistryTls>,
}

fn endpoint(text: &str) -> Option<Url> {
    let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("https://{text}") }).ok()?;
    (["http", "https"].contains(&url.scheme()) && url.has_host() && !text.contains(['@', '?', '#'])).then_some(url)
}

/// It becomes the name of a folder. Users often write a URL.
fn host(text: &str) -> Result<String, &'static str> {
    let host = text.split_once("://").map_or(text, |(_, rest)| rest).trim_end_matches('/').to_lowercase();
    let is_plain = host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c)) && !host.starts_with('.');
    let is_valid = host == ANY_REGISTRY || (is_plain && endpoint(&host).is_some());
    is_valid.then_some(host).ok_or("this entry names no registry; write HOST, HOST:PORT or \"*\"")
}

fn check_files(tls: &RegistryTls) -> Result<(), String> {
    if tls.cert_file.is_some() != tls.key_file.is_some() {
        return Err("cert_file and key_file go together; give both".to_owned());
    }
    let mut files = [&tls.ca_file, &tls.cert_file, &tls.key_file].into_iter().flatten();
    let missing = files.find(|path| !path.is_absolute() || !path.is_file());
    missing.map_or(Ok(()), |path| Err(format!("there is no file {}; give its full path", path.display())))
}

impl Registries {
    /// `None` if there is no such file.
    pub(crate) fn load(path: &Path) -> Result<Option<Self>, Error> {
        file::load_text(path)?.map(|text| Self::parse(path, &text)).transpose()
    }

    fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let at = |line, problem: &str| Error::at(&Origin::File { path: path.to_owned(), line }, problem);
        let near = |place: serde_saphyr::Location, problem: &str| at(place.line().try_into().unwrap_or(1), problem);
        let written: Option<Written> = yaml::parse(text).map_err(|fault| at(fault.line, &fault.message))?;
        let (Written { mirrors, configs }, mut registries) = (written.unwrap_or_default(), Self::default());
        for (name, Spanned { value, referenced, .. }) in mirrors.into_iter().flatten() {
            let (name, mirror) = (host(&name).map_err(|problem| near(referenced, problem))?, value.unwrap_or_default());
            if mirror.rewrite.is_some_and(|rules| !rules.is_empty()) {
                let problem = "stock containerd cannot `rewrite` names; remove it, and put a prefix in the endpoint, \
                               as in https://HOST/v2/PREFIX";
                return Err(near(referenced, problem));
            }
            let urls = registries.mirrors.entry(name).or_default();
            for text in mirror.endpoint.into_iter().flatten() {
                let problem = "this is no endpoint; write https://HOST[:PORT], with any password under `configs`";
                let url = endpoint(&text.value).ok_or_else(|| near(text.referenced, problem))?;
                urls.extend((!urls.contains(&url)).then_some(url));
            }
        }
        for (name, Spanned { value, referenced, .. }) in configs.into_iter().flatten() {
            let (name, config) = (host(&name).map_err(|problem| near(referenced, problem))?, value.unwrap_or_default());
            if name == ANY_REGISTRY && config.auth.is_some() {
                return Err(near(referenced, "stock containerd has no `auth` for \"*\"; name each registry"));
            }
            config.tls.iter().try_for_each(check_files).map_err(|problem| near(referenced, &problem))?;
            registries.logins.extend(config.auth.map(|login| (name.clone(), login)));
            registries.tls.extend(config.tls.map(|tls| (name, tls)));
        }
        Ok(registries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Registries, String> {
        Registries::parse(Path::new("r.yaml"), text).map_err(|error| error.to_string())
    }

    #[test]
    fn an_endpoint_that_is_listed_twice_counts_once() {
        let parsed = parse("mirrors:\n  docker.io:\n    endpoint: [a.lan, 'https://a.lan/', 'http://b']\n  bare.io:\n");
        let urls = parsed.unwrap().mirrors["docker.io"].iter().map(Url::to_string).collect::<Vec<_>>();
        assert_eq!(urls, ["https://a.lan/", "http://b/"]);
        assert_eq!(parse("# nothing yet\n"), Ok(Registries::default()));
    }

    #[test]
    fn a_password_of_digits_stays_as_it_was_typed() {
        let parsed = parse("configs:\n  https://a.lan:5000:\n    auth: {username: u, password: 0123}").unwrap();
        assert_eq!(parsed.logins["a.lan:5000"].password.as_deref(), Some("0123"));
    }

    #[test]
    fn a_mistake_is_given_with_its_line_and_without_the_password() {
        for (text, expected) in [
            ("configs:\n  a.lan:\n    auth: u:hunter2", "line 3"),
            ("configs:\n  a.lan:\n    auth:\n      pasword: hunter2", "line 4"),
            ("configs:\n  '*':\n    auth: {password: hunter2}", "name each registry"),
            ("configs:\n  ../x: {}", "names no registry"),
            ("configs:\n  a.lan: {tls: {ca_file: /nowhere}}", "/nowhere"),
            ("mirrors:\n  a.lan:\n    endpoint:\n      - https://u:hunter2@b", "line 4"),
            ("mirrors:\n  a.lan:\n    rewrite: {a: b}", "cannot `rewrite`"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
