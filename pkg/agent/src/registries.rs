//! Turns `registries.yaml` into containerd's `certs.d` and its logins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use coracle_config::{ANY_REGISTRY, Registries};
use coracle_host::files::{self, Access, FileError};
use serde_json::{Map, Value, json};
use url::Url;

const FILE: &str = "hosts.toml";
/// A file without it is the user's own.
const HEADER: &str = "# Written by Coracle from registries.yaml at each start.\n";

/// The server that a registry's name stands for. A URL leaves out a default port.
fn server(registry: &str) -> &str {
    let registry = registry.strip_suffix(":443").or(registry.strip_suffix(":80")).unwrap_or(registry);
    if registry == "docker.io" { "registry-1.docker.io" } else { registry }
}

/// TOML has no null.
fn without_nulls(value: Value) -> Value {
    value
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

fn tls(registries: &Registries, host: &str) -> Value {
    let own = registries.tls.iter().find(|(name, _)| server(name) == server(host)).map(|(_, tls)| tls);
    let tls = own.or(registries.tls.get(ANY_REGISTRY)).cloned().unwrap_or_default();
    let client = tls.cert_file.zip(tls.key_file).map(|pair| [pair]);
    without_nulls(
        json!({ "ca": tls.ca_file, "client": client, "skip_verify": tls.insecure_skip_verify.then_some(true) }),
    )
}

fn endpoint(registries: &Registries, url: &Url) -> (String, Value) {
    let mut settings = tls(registries, url.authority());
    settings["capabilities"] = json!(["pull", "resolve"]);
    // containerd would add `/v2` to a path that has it in the middle.
    if url.path().contains("/v2/") {
        settings["override_path"] = true.into();
    }
    (url.as_str().trim_end_matches('/').to_owned(), settings)
}

fn render_hosts(registries: &Registries, registry: &str, uses_only_mirrors: bool) -> String {
    let mirrors = registries.mirrors.get(registry).or(registries.mirrors.get(ANY_REGISTRY));
    let mut endpoints = Vec::from_iter(mirrors.into_iter().flatten().map(|url| endpoint(registries, url)));
    // What stands at the top is tried last. Without a `server`, that is the registry itself.
    let top = match endpoints.pop_if(|_| uses_only_mirrors) {
        Some((url, mut settings)) => {
            settings["server"] = url.into();
            settings
        }
        None => tls(registries, registry),
    };
    // Each on its own, since their order counts.
    let tables =
        [top].into_iter().chain(endpoints.into_iter().map(|(url, settings)| json!({ "host": { url: settings } })));
    HEADER.to_owned() + &tables.map(|table| toml::to_string(&table).expect("it holds no null")).collect::<String>()
}

/// By folder.
fn plan(registries: &Registries, uses_only_mirrors: bool) -> BTreeMap<&str, String> {
    let named = BTreeSet::from_iter(registries.mirrors.keys().chain(registries.tls.keys()).map(String::as_str));
    named
        .into_iter()
        .map(|name| {
            (if name == ANY_REGISTRY { "_default" } else { name }, render_hosts(registries, name, uses_only_mirrors))
        })
        .collect()
}

pub fn ensure_hosts(dir: &Path, registries: &Registries, uses_only_mirrors: bool) -> Result<(), FileError> {
    let planned = plan(registries, uses_only_mirrors);
    for folder in files::list(dir)?.into_iter().filter(|folder| folder.is_dir()) {
        let is_ours = files::load(&folder.join(FILE))?.is_some_and(|text| text.starts_with(HEADER.as_bytes()));
        if is_ours && !planned.keys().any(|name| folder.ends_with(name)) {
            files::ensure_absent(&folder.join(FILE))?;
            // An empty folder would hide `_default`.
            let _ = std::fs::remove_dir(folder);
        }
    }
    planned
        .iter()
        .try_for_each(|(name, text)| files::ensure_file(&dir.join(name).join(FILE), text.as_bytes(), Access::PUBLIC))
}

/// containerd's `registry.configs`.
pub fn render_logins(registries: &Registries) -> Map<String, Value> {
    let logins = registries.logins.iter().flat_map(|(host, login)| {
        let auth = json!({ "username": login.username, "password": login.password, "auth": login.auth, "identitytoken": login.identity_token });
        let names = [server(host)].into_iter().chain(host.contains(':').then_some(host.as_str()));
        names.map(move |name| (name.to_owned(), json!({ "auth": without_nulls(auth.clone()) })))
    });
    logins.collect()
}

#[cfg(test)]
mod tests {
    use coracle_config::RegistryTls;

    use super::*;

    fn check(uses_only_mirrors: bool) -> BTreeMap<String, String> {
        let mirrors = ["https://z.lan:5000", "http://a.lan/v2/hub"].map(|url| url.parse().unwrap()).into();
        let tls =
            [("z.lan:5000".to_owned(), RegistryTls { ca_file: Some("/ca \"x\"".into()), ..Default::default() })].into();
        let registries = Registries { mirrors: [("docker.io".to_owned(), mirrors)].into(), tls, ..Default::default() };
        let shown = |text: &str| {
            text[HEADER.len()..].replace("capabilities = [\"pull\", \"resolve\"]\n", "").replace('\n', " ")
        };
        plan(&registries, uses_only_mirrors).into_iter().map(|(name, text)| (name.to_owned(), shown(&text))).collect()
    }

    #[test]
    fn mirrors_keep_their_order_and_their_own_certificates() {
        let files = check(false);
        assert_eq!(
            files["docker.io"],
            r#"[host."https://z.lan:5000"] ca = '/ca "x"' [host."http://a.lan/v2/hub"] override_path = true "#
        );
        assert_eq!(files["z.lan:5000"], r#"ca = '/ca "x"' "#);
        assert!(
            check(true)["docker.io"]
                .starts_with(r#"override_path = true server = "http://a.lan/v2/hub" [host."https://z"#)
        );
    }
}
