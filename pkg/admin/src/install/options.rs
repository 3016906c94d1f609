//! The installer's own options: the variables that start with `INSTALL_CORACLE_`, or else `INSTALL_K3S_`.

use std::path::PathBuf;
use std::time::Duration;

use coracle_config::Environment;

#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    WhereAbsent,
    Skip,
    Force,
}

pub struct Options {
    /// Words to put before the arguments.
    pub exec: String,
    pub(super) name: Option<String>,
    pub(super) kind: Option<String>,
    pub(super) bin_dir: Option<PathBuf>,
    pub(super) bin_dir_is_read_only: Option<bool>,
    pub(super) systemd_dir: Option<PathBuf>,
    pub(super) links: Links,
    pub(super) enables: bool,
    pub(super) starts: bool,
    pub(super) forces_restart: bool,
    pub(super) forgets_options: bool,
    pub(super) limit: Duration,
}

struct Variables<'a>(&'a Environment);

impl Variables<'_> {
    fn get<T>(&self, name: &str, rule: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        let names = Environment::PREFIXES.map(|prefix| format!("INSTALL_{prefix}{name}"));
        let found =
            names.iter().find_map(|name| Some((name, self.0.variables.get(name).filter(|text| !text.is_empty())?)));
        found
            .map(|(name, text)| parse(text).ok_or_else(|| format!("`{text}` is not a valid {name}; {rule}")))
            .transpose()
    }

    fn answer(&self, name: &str) -> Result<Option<bool>, String> {
        self.get(name, "write true or false", |text| text.parse().ok())
    }

    fn switch(&self, name: &str) -> Result<bool, String> {
        Ok(self.answer(name)?.unwrap_or(false))
    }

    fn folder(&self, name: &str) -> Result<Option<PathBuf>, String> {
        let is_plain =
            |text: &str| text.starts_with('/') && !text.contains(|c: char| c.is_control() || "\"'\\".contains(c));
        self.get(name, "write a full path, without quotes or backslashes", |text| is_plain(text).then(|| text.into()))
    }
}

impl Options {
    pub fn load(environment: &Environment) -> Result<Self, String> {
        let variables = Variables(environment);
        let is_name =
            |text: &str| text.len() <= 64 && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c));
        let is_kind = |text: &str| ["notify", "exec", "simple"].contains(&text);
        let links =
            |text: &str| [("skip", Links::Skip), ("force", Links::Force)].into_iter().find(|(word, _)| *word == text);
        let enables = !variables.switch("SKIP_ENABLE")?;
        Ok(Self {
            exec: variables.get("EXEC", "", |text| Some(text.to_owned()))?.unwrap_or_default(),
            name: variables.get("NAME", "use up to 64 letters, digits, `-` and `_`", |text| {
                is_name(text).then(|| format!("coracle-{text}"))
            })?,
            kind: variables
                .get("TYPE", "choose notify, exec or simple", |text| is_kind(text).then(|| text.to_owned()))?,
            bin_dir: variables.folder("BIN_DIR")?,
            bin_dir_is_read_only: variables.answer("BIN_DIR_READ_ONLY")?,
            systemd_dir: variables.folder("SYSTEMD_DIR")?,
            links: variables
                .get("SYMLINK", "choose skip or force", links)?
                .map_or(Links::WhereAbsent, |(_, links)| links),
            // As with k3s, a service that is not enabled is not started.
            starts: !variables.switch("SKIP_START")? && enables,
            enables,
            forces_restart: variables.switch("FORCE_RESTART")?,
            forgets_options: variables.switch("RESET_OPTIONS")?,
            limit: variables
                .get("TIMEOUT", "write a duration, such as 5m", |text| coracle_config::duration(text).ok())?
                .unwrap_or(Duration::from_secs(300)),
        })
    }
}
