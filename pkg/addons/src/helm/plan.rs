//! Turns a HelmChart into Helm's commands and files. What may be secret goes into a file, and never into an argument.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use coracle_api::{Key, items, text};
use serde_json::{Value, json};

/// Helm's own default.
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const MAX_RELEASE_NAME: usize = 53;
pub const REPOSITORIES: &str = "repositories.yaml";
pub const REGISTRIES: &str = "registries.json";

pub type Data = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Inputs {
    pub key: Key,
    pub spec: Value,
    /// The HelmChartConfig's, or null.
    pub config: Value,
    /// Those that exist among [`Self::named_secrets`].
    pub secrets: BTreeMap<String, Data>,
    /// From `repoCAConfigMap`.
    pub authorities: String,
}

/// Paths are relative to Helm's working folder.
#[derive(Default)]
pub struct Job {
    pub files: Data,
    pub commands: Vec<Vec<String>>,
    /// For each hook.
    pub timeout: Duration,
}

impl Job {
    fn file(&mut self, name: &str, contents: impl Into<Vec<u8>>) -> String {
        let name = format!("{}-{name}", self.files.len());
        self.files.insert(name.clone(), contents.into());
        name
    }
}

pub fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_url(text: &str, schemes: &[&str]) -> bool {
    let parts = text.split_once("://").filter(|(scheme, _)| schemes.contains(scheme));
    parts.is_some_and(|(_, rest)| {
        !rest.contains("..") && rest.split('/').next().is_some_and(|host| !host.contains(['@', '%']))
    })
}

impl Inputs {
    pub fn target(&self) -> Result<&str, String> {
        let target = Some(text(&self.spec["targetNamespace"])).filter(|name| !name.is_empty()).unwrap_or(&self.key.0);
        is_word(target).then_some(target).ok_or_else(|| "targetNamespace is no name; correct it".to_owned())
    }

    pub fn named_secrets(&self) -> Vec<String> {
        let values = [&self.spec, &self.config].into_iter().flat_map(|spec| items(&spec["valuesSecrets"]));
        let all = values.chain([&self.spec["authSecret"], &self.spec["dockerRegistrySecret"]]);
        all.filter_map(|entry| entry["name"].as_str().filter(|name| is_word(name)).map(str::to_owned)).collect()
    }

    fn secret(&self, reference: &Value, key: &str) -> Result<&[u8], String> {
        let name = text(&reference["name"]);
        let found = self.secrets.get(name).and_then(|data| data.get(key)).map(Vec::as_slice);
        found.ok_or_else(|| format!("there is no Secret {name} with the key {key} in {}; create it", self.key.0))
    }

    fn start(&self, verb: &str) -> Result<(Job, Vec<String>), String> {
        let given = self.spec["timeout"].as_str().map(coracle_config::duration).transpose();
        let timeout =
            given.map_err(|problem| format!("timeout is wrong; {problem}"))?.unwrap_or(TIMEOUT).min(MAX_TIMEOUT);
        let flags = [format!("--namespace={}", self.target()?), format!("--timeout={}s", timeout.as_secs())];
        Ok((
            Job { timeout, ..Job::default() },
            [verb.to_owned(), self.key.1.clone()].into_iter().chain(flags).collect(),
        ))
    }

    /// Gives what Helm is to call the chart. That is never a path but one of our own.
    fn plan_source(&self, job: &mut Job, args: &mut Vec<String>) -> Result<String, String> {
        let (spec, content) = (&self.spec, text(&self.spec["chartContent"]));
        if !content.is_empty() {
            let archive = BASE64_STANDARD.decode(content.split_whitespace().collect::<String>());
            return Ok(
                job.file("chart.tgz", archive.map_err(|_| "chartContent is not base64; encode the chart's .tgz")?)
            );
        }
        let authorities = format!("{}\n{}", text(&spec["repoCA"]), self.authorities);
        let ca_file = (!authorities.trim().is_empty()).then(|| job.file("ca.pem", authorities));
        args.extend(ca_file.iter().map(|file| format!("--ca-file={file}")));
        let field = |key| self.secret(&spec["authSecret"], key).map(String::from_utf8_lossy);
        let login =
            spec.get("authSecret").map(|_| Ok::<_, String>((field("username")?, field("password")?))).transpose()?;
        let (chart, repo) = (text(&spec["chart"]), text(&spec["repo"]).trim_end_matches('/'));
        // k3s lets a name begin with that of its repository.
        let name = Some(chart.split_once('/').map_or(chart, |(_, name)| name))
            .filter(|name| is_word(name) && is_word(&chart.replace('/', "")));
        let source = match name {
            Some(name) if is_url(repo, &["oci"]) => format!("{repo}/{name}"),
            Some(name) if is_url(repo, &["http", "https"]) => {
                let (username, password) = login.unzip();
                let entry = json!({
                    "name": "source", "url": repo, "username": username, "password": password, "caFile": ca_file,
                    "insecure_skip_tls_verify": spec["insecureSkipTLSVerify"], "pass_credentials_all": spec["authPassCredentials"],
                });
                job.files.insert(REPOSITORIES.into(), json!({ "repositories": [entry] }).to_string().into());
                job.commands.push(vec!["repo".into(), "update".into()]);
                return Ok(format!("source/{name}"));
            }
            _ if is_url(chart, &["oci", "http", "https"]) => chart.to_owned(),
            _ => {
                let remedy = "give a name with an https:// repo, an oci:// or https:// address without a password, or chartContent";
                return Err(format!("chart and repo lead to no chart; {remedy}"));
            }
        };
        if let Some(reference) = spec.get("dockerRegistrySecret") {
            job.files.insert(REGISTRIES.into(), self.secret(reference, ".dockerconfigjson")?.into());
        } else if let Some((username, password)) = login {
            let host = source.strip_prefix("oci://").and_then(|rest| rest.split('/').next());
            let host = host.ok_or("Helm sends authSecret only to a repository; give repo, and the chart's name")?;
            let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
            job.files.insert(REGISTRIES.into(), json!({ "auths": { host: { "auth": auth } } }).to_string().into());
        }
        Ok(source)
    }

    /// In k3s's order, in which the later wins.
    fn plan_values(&self, job: &mut Job, args: &mut Vec<String>) -> Result<(), String> {
        for spec in [&self.spec, &self.config] {
            let mut all = Vec::from_iter(spec["valuesContent"].as_str().map(Vec::from));
            all.extend(spec.get("values").map(|values| values.to_string().into()));
            for entry in items(&spec["valuesSecrets"]) {
                for key in items(&entry["keys"]) {
                    match self.secret(entry, text(key)) {
                        Err(_) if entry["ignoreUpdates"] == true => {}
                        found => all.push(found?.into()),
                    }
                }
            }
            args.extend(all.into_iter().map(|values| format!("--values={}", job.file("values.yaml", values))));
        }
        for (key, value) in self.spec["set"].as_object().into_iter().flatten() {
            if key.contains([',', '=']) {
                return Err("a key in set has a comma or an equals sign; use valuesContent".to_owned());
            }
            let is_typed = |text: &str| ["true", "false", "null"].contains(&&*text.to_lowercase());
            let is_list = |text: &str| text.starts_with('{') && text.ends_with('}') && !text.contains([':', '=']);
            args.push(match value.as_str() {
                Some(text) if is_typed(text) => format!("--set={key}={text}"),
                Some(text) if is_list(text) => format!("--set-string={key}={text}"),
                Some(text) => format!("--set-file={key}={}", job.file("value", text)),
                None if value.is_object() || value.is_array() => {
                    return Err(format!("{key} in set is no single value; use values"));
                }
                None => format!("--set-json={key}={value}"),
            });
        }
        Ok(())
    }

    /// A failed upgrade leaves the release as it is. Nothing here rolls back or uninstalls.
    pub fn plan_upgrade(&self) -> Result<Job, String> {
        if self.key.1.len() > MAX_RELEASE_NAME {
            return Err(format!("a release's name has at most {MAX_RELEASE_NAME} characters; rename the HelmChart"));
        }
        let (mut job, mut args) = self.start("upgrade")?;
        args.extend(["--install", "--reset-values", "--history-max=10", "--hide-notes"].map(str::to_owned));
        for (field, flag) in [
            ("version", "version"),
            ("createNamespace", "create-namespace"),
            ("takeOwnership", "take-ownership"),
            ("serverSide", "server-side"),
            ("forceConflicts", "force-conflicts"),
            ("plainHTTP", "plain-http"),
            ("insecureSkipTLSVerify", "insecure-skip-tls-verify"),
        ] {
            args.extend(
                self.spec.get(field).map(|value| format!("--{flag}={}", value.as_str().unwrap_or(&value.to_string()))),
            );
        }
        self.plan_values(&mut job, &mut args)?;
        let source = self.plan_source(&mut job, &mut args)?;
        args.insert(2, source);
        job.commands.push(args);
        Ok(job)
    }

    pub fn plan_removal(&self) -> Result<Job, String> {
        let (job, args) = self.start("uninstall")?;
        Ok(Job { commands: vec![[args, vec!["--ignore-not-found".to_owned()]].concat()], ..job })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(spec: Value, config: Value) -> Result<Job, String> {
        let data = ["username", "password", "v"].map(|key| (key.to_owned(), b"hunter2".to_vec())).into();
        Inputs {
            key: ("ns".into(), "app".into()),
            spec,
            config,
            secrets: [("s".into(), data)].into(),
            ..Default::default()
        }
        .plan_upgrade()
    }

    #[test]
    fn no_chart_is_a_local_path() {
        for (chart, repo) in [
            ("/etc", ""),
            ("etc", ""),
            ("../x", "https://a"),
            ("a/../x", "https://a"),
            ("x", "file:///etc"),
            ("file:///etc/x.tgz", ""),
            ("https://a/../../x", ""),
            ("--post-renderer=x", "https://a"),
            ("https://u:p@a/x.tgz", ""),
        ] {
            assert!(plan(json!({ "chart": chart, "repo": repo }), Value::Null).is_err(), "{chart} {repo}");
        }
        assert!(plan(json!({ "chart": "oci://a/x", "set": { "a=/etc/shadow,b": "c" } }), Value::Null).is_err());
    }

    #[test]
    fn secrets_are_in_files_and_the_config_comes_after_the_chart() {
        for repo in ["https://a", "oci://a"] {
            let spec = json!({
                "chart": "stable/x", "repo": repo, "authSecret": { "name": "s" }, "set": { "a": "hunter2", "b": 2, "c": "true" },
                "valuesSecrets": [{ "name": "s", "keys": ["v"] }],
            });
            let job = plan(spec, json!({ "valuesContent": "last" })).unwrap();
            let line = job.commands.concat().join(" ");
            let values =
                "--values=0-values.yaml --values=1-values.yaml --set-file=a=2-value --set-json=b=2 --set=c=true";
            assert!(line.ends_with(values) && !line.contains("hunter2"), "{line}");
            assert_eq!(job.files["1-values.yaml"], b"last");
            assert!(job.files.contains_key(if repo == "oci://a" { REGISTRIES } else { REPOSITORIES }));
        }
    }
}
