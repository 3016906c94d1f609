//! What `up` keeps on a host.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use coracle_config::{Environment, Given, KubeconfigSettings, Layout, UP_DIR};
use coracle_host::files::{self, Access};
use coracle_service::Installed;
use coracle_workflow::Cause;

use crate::protocol::{ADDONS, CONFIG, Changes, FORMAT, Record};

pub const RECORD: &str = "record.json";

pub struct Holdings {
    pub record: Option<Record>,
    pub service: Option<Installed>,
    /// The installed binary, or else ours.
    pub program: PathBuf,
    pub given: Given,
    pub environment: Environment,
    pub layout: Layout,
}

pub fn load_text(path: &Path) -> Result<String, Cause> {
    Ok(String::from_utf8(files::load(path)?.ok_or_else(|| format!("there is no file {}", path.display()))?)?)
}

impl Holdings {
    pub fn load(own: &Path) -> Result<Self, Cause> {
        let (config, record) = (Path::new(UP_DIR).join(CONFIG), Path::new(UP_DIR).join(RECORD));
        let parse = |json: Vec<u8>| serde_json::from_slice::<Record>(&json).ok().filter(|found| found.format == FORMAT);
        let unreadable = || {
            format!(
                "{} is damaged, or from a newer release; run that release, or `coracle uninstall` there",
                record.display()
            )
        };
        let record = files::load(&record)?.map(|json| parse(json).ok_or_else(unreadable)).transpose()?;
        let (given, environment) = (
            if config.exists() { Given::of_file(&config) } else { Given::default() },
            Environment::load().without_variables(),
        );
        let service = Installed::load_all()?.into_iter().next();
        Ok(Self {
            program: service.as_ref().map_or(own, |service| &service.program).to_owned(),
            // Settings that someone has broken must not keep us from writing them again.
            layout: Layout::load(&given, &environment).unwrap_or_else(|_| Layout::new(environment.user.data_dir())),
            record,
            service,
            given,
            environment,
        })
    }

    pub fn reload(&self) -> Result<Self, Cause> {
        Self::load(&self.program)
    }

    pub fn kubeconfig(&self) -> Result<PathBuf, Cause> {
        Ok(KubeconfigSettings::load(&self.given, &self.environment)?.path)
    }

    pub fn addons(&self) -> PathBuf {
        self.layout.manifests().join("coracle-up")
    }

    fn path(&self, name: &str) -> Result<PathBuf, Cause> {
        if name.is_empty() || !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err("that is no name for a file of ours".into());
        }
        Ok(name
            .strip_prefix(ADDONS)
            .map_or_else(|| Path::new(UP_DIR).join(name), |addon| self.addons().join(addon.trim_start_matches('/'))))
    }

    pub fn digests(&self) -> Result<BTreeMap<String, String>, Cause> {
        let mut all = BTreeMap::new();
        for (prefix, folder) in
            [("", UP_DIR.into()), ("config.yaml.d/", Path::new(UP_DIR).join("config.yaml.d")), (ADDONS, self.addons())]
        {
            for path in files::list(&folder)?.into_iter().filter(|path| path.is_file() && !path.ends_with(RECORD)) {
                let name = format!("{prefix}{}", path.file_name().unwrap_or_default().display());
                all.insert(name, coracle_admin::upgrade::digest_of(&path).unwrap_or_default());
            }
        }
        Ok(all)
    }

    /// The changes that would undo these.
    pub fn plan_undo(&self, changes: &Changes) -> Result<Changes, Cause> {
        changes.keys().map(|name| Ok((name.clone(), load_text(&self.path(name)?).ok()))).collect()
    }

    pub fn write(&self, changes: &Changes) -> Result<(), Cause> {
        files::ensure_dir(Path::new(coracle_config::CONFIG_DIR), 0o755)?;
        files::ensure_dir(Path::new(UP_DIR), 0o700)?;
        changes.iter().try_for_each(|(name, text)| match text {
            Some(text) => Ok(files::ensure_file(&self.path(name)?, text.as_bytes(), Access::PRIVATE)?),
            None => Ok(files::ensure_absent(&self.path(name)?)?),
        })
    }

    pub fn save_record(&self, record: &Record) -> Result<(), Cause> {
        self.write(&[(RECORD.into(), Some(serde_json::to_string(record)?))].into())
    }
}
