//! What an install is to make of the machine, from what is there and what was asked for.

use std::path::{Path, PathBuf};

use coracle_config::{AgentSettings, Environment, Given, ServerSettings, ServiceOptions};
use coracle_host::files;
use coracle_service::{Init, Installed, Role};
use coracle_workflow::Cause;

use super::Options;

pub struct Plan {
    pub service: Installed,
    pub earlier: Option<Installed>,
    pub options: ServiceOptions,
}

fn default_bin_dir() -> PathBuf {
    let usual = Path::new("/usr/local/bin");
    let is_writable = files::ensure_dir(usual, 0o755).is_ok() && tempfile::tempfile_in(usual).is_ok();
    if is_writable { usual.to_owned() } else { "/opt/bin".into() }
}

fn has_url(options: &ServiceOptions) -> bool {
    options.flags.iter().any(|flag| flag.starts_with("--server="))
        || Environment::PREFIXES.iter().any(|prefix| options.variables.contains_key(&format!("{prefix}URL")))
}

impl Plan {
    pub fn new(asked: &Options, role: Option<Role>, given: &Given, environment: &Environment) -> Result<Self, Cause> {
        let mut all = Installed::load_all()?;
        all.retain(|service| asked.name.as_ref().is_none_or(|name| *name == service.name));
        all.sort_by_key(|service| Some(service.role) != role);
        let earlier = all.into_iter().next();
        let kept = earlier
            .as_ref()
            .filter(|_| !asked.forgets_options)
            .map(Installed::load_options)
            .transpose()?
            .unwrap_or_default();
        let options = kept.clone().merge(given, environment);
        options.check_secrets_hold(given, environment)?;

        let is_joining = has_url(&options) && !has_url(&kept);
        let role = role
            .or(is_joining.then_some(Role::Agent))
            .or(earlier.as_ref().map(|service| service.role))
            .unwrap_or(Role::Server);
        if let Some(other) = earlier.as_ref().filter(|service| service.role != role) {
            let (was, wanted) = (other.role.name(), role.name());
            return Err(
                format!("this machine is installed as {was}, not as {wanted}; run `coracle uninstall` first").into()
            );
        }
        let name = asked
            .name
            .clone()
            .unwrap_or_else(|| if role == Role::Agent { "coracle-agent" } else { "coracle" }.to_owned());
        let program = match (&asked.bin_dir, &earlier) {
            (Some(dir), _) => dir.join("coracle"),
            (None, Some(service)) => service.program.clone(),
            (None, None) if asked.bin_dir_is_read_only == Some(true) => std::env::current_exe()?,
            (None, None) => default_bin_dir().join("coracle"),
        };
        let mut service = earlier.clone().unwrap_or_else(|| Installed::new(name, role, program.clone()));
        (service.program, service.flags) = (program, options.flags.clone());
        service.program_is_foreign =
            asked.bin_dir_is_read_only.unwrap_or(service.program_is_foreign && asked.bin_dir.is_none());
        service.init = service.init.or_else(Init::detect);
        if let Some(Init::Systemd { dir, kind }) = &mut service.init {
            (*dir, *kind) =
                (asked.systemd_dir.clone().unwrap_or(dir.clone()), asked.kind.clone().unwrap_or(kind.clone()));
        }
        Ok(Self { service, earlier, options })
    }

    /// What the service will see, which is nothing of this shell.
    pub fn settings(&self, environment: &Environment) -> (Given, Environment) {
        self.options.beneath(Given::default(), &environment.without_variables())
    }

    /// Gives whether the service runs a node.
    pub fn check(&self, environment: &Environment) -> Result<bool, Cause> {
        let (given, environment) = self.settings(environment);
        match self.service.role {
            Role::Agent => Ok(AgentSettings::load(&given, &environment).map(|_| true)?),
            Role::Server
                if let ServerSettings { reset: None, node, .. } = ServerSettings::load(&given, &environment)? =>
            {
                Ok(node.is_some())
            }
            Role::Server => {
                Err("a service cannot have --cluster-reset; run `coracle server --cluster-reset` by hand".into())
            }
        }
    }
}
