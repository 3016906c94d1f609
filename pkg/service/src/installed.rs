//! What the installer has put on this machine. Format 1 of `/etc/coracle/services/NAME.json` is [`Installed`].

use std::path::{Path, PathBuf};

use coracle_config::{CONFIG_DIR, ServiceOptions};
use coracle_host::files::{self, Access};
use serde::{Deserialize, Serialize};

use crate::{Error, Init, Role, environment_file};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Installed {
    format: u32,
    pub name: String,
    pub role: Role,
    pub program: PathBuf,
    /// The installer may not replace or remove it.
    pub program_is_foreign: bool,
    /// These hold no secret.
    pub flags: Vec<String>,
    pub init: Option<Init>,
    pub links: Vec<PathBuf>,
    /// A digest of the files that the installer last started it with.
    pub started_with: Option<String>,
}

fn folder() -> PathBuf {
    Path::new(CONFIG_DIR).join("services")
}

impl Installed {
    pub fn new(name: String, role: Role, program: PathBuf) -> Self {
        let (flags, links) = Default::default();
        Self {
            format: FORMAT,
            name,
            role,
            program,
            program_is_foreign: false,
            flags,
            init: None,
            links,
            started_with: None,
        }
    }

    /// In the order of their names.
    pub fn load_all() -> Result<Vec<Self>, Error> {
        let load = |path: PathBuf| {
            let found = serde_json::from_slice::<Self>(&files::load(&path)?.unwrap_or_default());
            found.ok().filter(|found| found.format == FORMAT).ok_or(Error::Unreadable(path))
        };
        let records =
            files::list(&folder())?.into_iter().filter(|path| path.extension().is_some_and(|end| end == "json"));
        let mut all = records.map(load).collect::<Result<Vec<_>, _>>()?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub fn record_file(&self) -> PathBuf {
        folder().join(format!("{}.json", self.name))
    }

    pub fn environment_file(&self) -> PathBuf {
        Path::new(CONFIG_DIR).join(format!("{}.env", self.name))
    }

    pub fn last_words_file(&self) -> PathBuf {
        format!("/run/{}.error", self.name).into()
    }

    pub fn save(&self) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(self).expect("its paths came from text");
        Ok(files::ensure_file(&self.record_file(), &json, Access::PUBLIC)?)
    }

    /// A user without root gets no variables.
    pub fn load_options(&self) -> Result<ServiceOptions, Error> {
        let path = self.environment_file();
        let text =
            if coracle_host::privileges::is_root() { files::load(&path)?.unwrap_or_default() } else { Vec::new() };
        let variables = environment_file::parse(&String::from_utf8_lossy(&text), &path)?;
        Ok(ServiceOptions { flags: self.flags.clone(), variables })
    }

    /// The environment file and those of the init system, each with its text and its mode.
    pub fn render_files(&self, options: &ServiceOptions) -> Result<Vec<(PathBuf, String, u32)>, Error> {
        let own = (self.environment_file(), environment_file::render(&options.variables)?, 0o600);
        Ok([own].into_iter().chain(self.init.iter().flat_map(|init| init.render(self))).collect())
    }

    /// How to run it without an init system.
    pub fn render_command(&self) -> String {
        let quote = crate::openrc::quote;
        let words =
            [self.program.display().to_string(), self.role.name().to_owned()].into_iter().chain(self.flags.clone());
        let command = Vec::from_iter(words.map(|word| quote(&word))).join(" ");
        format!("(set -a; . {}; exec {command})", quote(&self.environment_file().to_string_lossy()))
    }
}
