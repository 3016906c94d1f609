//! What settings depend on, besides flags and files.

use std::collections::BTreeMap;

use coracle_host::{kernel, privileges};

use crate::User;

pub struct Environment {
    pub variables: BTreeMap<String, String>,
    pub user: User,
    pub hostname: String,
}

impl Environment {
    /// The prefixes of variables that hold settings, in order of precedence.
    pub const PREFIXES: [&str; 2] = ["CORACLE_", "K3S_"];

    pub fn load() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        };
        let home = std::env::home_dir().unwrap_or_else(|| "/".into());
        Self {
            variables: std::env::vars_os().map(text).collect(),
            user: if privileges::is_root() { User::Root } else { User::Other { home } },
            hostname: kernel::hostname(),
        }
    }

    /// What a service starts from.
    pub fn without_variables(&self) -> Self {
        Self { variables: BTreeMap::new(), user: self.user.clone(), hostname: self.hostname.clone() }
    }

    pub(crate) fn find(&self, suffix: &str) -> Option<(String, &str)> {
        Self::PREFIXES.iter().map(|prefix| format!("{prefix}{suffix}")).find_map(|name| {
            let value = self.variables.get(&name).filter(|value| !value.is_empty())?;
            Some((name, value.as_str()))
        })
    }
}
