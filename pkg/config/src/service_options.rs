//! The flags and variables that an installed service runs with, and how a later install changes them.

use std::collections::BTreeMap;
use std::path;

use crate::catalog::{self, Setting};
use crate::values::Values;
use crate::{Environment, Error, Given, Origin};

/// Settings that stay off the command line. Their variables carry them instead.
const SECRETS: [&str; 6] =
    ["token", "agent-token", "datastore-endpoint", "etcd-s3-access-key", "etcd-s3-secret-key", "etcd-s3-session-token"];
/// Giving one of a pair replaces the other.
const PAIRS: [[&str; 2]; 2] = [["token", "token-file"], ["agent-token", "agent-token-file"]];

/// It has no `Debug`, since the variables may hold the token.
#[derive(Clone, Default)]
pub struct ServiceOptions {
    /// Each is `--NAME=VALUE`.
    pub flags: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

fn split(flag: &str) -> Option<(Setting, &str)> {
    let (name, value) = flag.strip_prefix("--")?.split_once('=')?;
    Some((catalog::find(name).ok()?, value))
}

fn variables_of(setting: &Setting) -> Vec<String> {
    setting.env.into_iter().flat_map(|suffix| Environment::PREFIXES.map(|prefix| format!("{prefix}{suffix}"))).collect()
}

fn is_passed_on(name: &str) -> bool {
    let is_plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    is_plain
        && (name.starts_with("CONTAINERD_")
            || ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"].contains(&&*name.to_uppercase()))
}

impl ServiceOptions {
    /// Each setting that is given now, by flag or variable, replaces all that it was before. An empty flag removes it.
    pub fn merge(mut self, given: &Given, environment: &Environment) -> Self {
        for setting in catalog::all() {
            let flags =
                Vec::from_iter(given.0.iter().filter(|(own, _)| own.name == setting.name).map(|(_, text)| &**text));
            let variable = setting.env.and_then(|suffix| environment.find(suffix)).filter(|_| flags.is_empty());
            if flags.is_empty() && variable.is_none() {
                continue;
            }
            let is_new = |other: &Setting| {
                given.0.iter().any(|(own, _)| own.name == other.name)
                    || other.env.and_then(|end| environment.find(end)).is_some()
            };
            let is_twin =
                |other: &Setting| PAIRS.iter().any(|pair| pair.contains(&setting.name) && pair.contains(&other.name));
            for old in catalog::all().filter(|other| other.name == setting.name || (is_twin(other) && !is_new(other))) {
                self.flags.retain(|flag| split(flag).is_none_or(|(own, _)| own.name != old.name));
                variables_of(&old).iter().for_each(|name| _ = self.variables.remove(name));
            }
            // The service has another working directory.
            let anchored = |text: &str| match ["FILE", "DIR"].contains(&setting.value) && !text.starts_with('~') {
                true => path::absolute(text).map_or_else(|_| text.to_owned(), |path| path.display().to_string()),
                false => text.to_owned(),
            };
            self.variables.extend(variable.map(|(name, text)| (name, anchored(text))));
            for text in flags.into_iter().filter(|text| !text.is_empty()) {
                match variables_of(&setting).into_iter().find(|_| SECRETS.contains(&setting.name)) {
                    Some(variable) => _ = self.variables.insert(variable, text.to_owned()),
                    None => self.flags.push(format!("--{}={}", setting.name, anchored(text))),
                }
            }
        }
        self.variables.extend(environment.variables.clone().into_iter().filter(|(name, _)| is_passed_on(name)));
        self.flags.sort_by_key(|flag| split(flag).map(|(setting, _)| setting.name));
        self
    }

    /// A secret flag becomes a variable, over which a settings file would silently win.
    pub fn check_secrets_hold(&self, given: &Given, environment: &Environment) -> Result<(), Error> {
        let (own, environment) = self.beneath(Given::default(), environment);
        let values = Values::load(&own, &environment)?;
        for (setting, text) in given.0.iter().filter(|(setting, _)| SECRETS.contains(&setting.name)) {
            let is_rival =
                |value: &&crate::values::Value| matches!(value.origin, Origin::File { .. }) && value.text != *text;
            if let Some(rival) = values.all(setting.name).iter().find(is_rival) {
                return Err(Error::at(
                    &rival.origin,
                    format!("`{}` is given as a flag too; remove one of them", setting.name),
                ));
            }
        }
        Ok(())
    }

    /// What a command goes by: its own flags and variables, and for the rest, these.
    pub fn beneath(&self, given: Given, environment: &Environment) -> (Given, Environment) {
        let is_overridden = |setting: &Setting| setting.env.and_then(|suffix| environment.find(suffix)).is_some();
        let own = self.flags.iter().filter_map(|flag| split(flag)).filter(|(setting, _)| !is_overridden(setting));
        let given = Given(own.map(|(setting, text)| (setting, text.to_owned())).chain(given.0).collect());
        let variables = self.variables.clone().into_iter().chain(environment.variables.clone()).collect();
        (given, Environment { variables, user: environment.user.clone(), hostname: environment.hostname.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(earlier: ServiceOptions, words: &str) -> ServiceOptions {
        let (flags, variables): (Vec<&str>, Vec<&str>) =
            words.split_whitespace().partition(|word| word.starts_with('-'));
        let given = Given(
            flags.into_iter().map(|flag| split(flag).map(|(setting, text)| (setting, text.into())).unwrap()).collect(),
        );
        let variables =
            variables.into_iter().map(|word| word.split_once('=').map(|(a, b)| (a.into(), b.into())).unwrap());
        earlier.merge(
            &given,
            &Environment { variables: variables.collect(), user: crate::User::Root, hostname: "a".into() },
        )
    }

    fn check(first: &str, second: &str) -> String {
        let ServiceOptions { flags, variables } = merge(merge(ServiceOptions::default(), first), second);
        Vec::from_iter(flags.into_iter().chain(variables.iter().map(|(name, value)| format!("{name}={value}"))))
            .join(" ")
    }

    #[test]
    fn only_what_is_given_again_changes() {
        assert_eq!(check("--tls-san=a --tls-san=b --debug=true", ""), "--debug=true --tls-san=a --tls-san=b");
        assert_eq!(check("--tls-san=a --tls-san=b --debug=true", "--tls-san=c"), "--debug=true --tls-san=c");
        assert_eq!(check("--tls-san=a K3S_DEBUG=1", "--tls-san= --debug="), "");
        assert_eq!(check("--node-name=a CORACLE_URL=x", "K3S_NODE_NAME=b K3S_URL=y"), "K3S_NODE_NAME=b K3S_URL=y");
    }

    #[test]
    fn secrets_become_variables_and_strangers_are_left_out() {
        assert_eq!(check("--token=a AWS_ACCESS_KEY_ID=b HOME=c no_proxy=d", ""), "CORACLE_TOKEN=a no_proxy=d");
        assert!(SECRETS.iter().all(|name| check(&format!("--{name}=a"), "").starts_with("CORACLE_")));
        assert_eq!(check("--token-file=/a", "--token=b"), "CORACLE_TOKEN=b");
    }
}
