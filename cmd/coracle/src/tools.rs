//! `coracle kubectl`, `helm`, `crictl` and `ctr`: the bundled tools, pointed at this machine's cluster.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Command;
use coracle_bundle::{Bundle, Programs};
use coracle_config::{Environment, Given, KubeconfigSettings, Layout, User};

use crate::settings::Context as Settings;

pub struct Tool {
    name: &'static str,
    about: &'static str,
}

const TOOLS: [Tool; 4] = [
    Tool { name: "kubectl", about: "Run kubectl" },
    Tool { name: "helm", about: "Run Helm" },
    Tool { name: "crictl", about: "Run crictl, to look at pods and images on this node" },
    Tool { name: "ctr", about: "Run ctr, containerd's own client" },
];

/// For the help alone. [`find`] takes these before any flag is parsed.
pub fn commands() -> impl Iterator<Item = Command> {
    TOOLS.iter().map(|tool| Command::new(tool.name).about(tool.about))
}

/// The tool that the program's own name or its first argument asks for, and the tool's arguments.
pub fn find(args: &[OsString]) -> Option<(&'static Tool, &[OsString])> {
    let names = [Path::new(args.first()?).file_name(), args.get(1).map(OsString::as_os_str)];
    (1..)
        .zip(names)
        .find_map(|(skip, name)| Some((TOOLS.iter().find(|tool| name == Some(tool.name.as_ref()))?, &args[skip..])))
}

impl Tool {
    /// Returns only if the tool could not be started.
    pub fn run(&self, args: &[OsString]) -> Result<()> {
        crate::pack::ensure_bundle()?;
        let Settings { given, environment, .. } = Settings::around(Given::default());
        let socket = Layout::containerd_socket();
        let defaults: Vec<(&str, OsString)> = match self.name {
            "kubectl" => find_kubeconfig(args, KubeconfigSettings::load(&given, &environment).ok())?
                .map(|path| ("KUBECONFIG", path.into()))
                .into_iter()
                .collect(),
            // Most of its commands need no cluster, so one that is out of reach is left for it to report.
            "helm" => {
                let found =
                    find_kubeconfig(args, KubeconfigSettings::load(&given, &environment).ok()).unwrap_or_default();
                Vec::from_iter(found.map(|path| ("KUBECONFIG", path.into())))
            }
            "crictl" => vec![
                ("CONTAINER_RUNTIME_ENDPOINT", format!("unix://{}", socket.display()).into()),
                // Otherwise it warns that it has no settings file, or takes another runtime's.
                ("CRI_CONFIG_FILE", "/dev/null".into()),
            ],
            _ => vec![("CONTAINERD_ADDRESS", socket.into()), ("CONTAINERD_NAMESPACE", "k8s.io".into())],
        };
        let path = ensure_programs(&given, &environment)?.path(self.name);
        let unset = defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none_or(|value| value.is_empty()));
        let error = std::process::Command::new(&path).arg0(self.name).args(args).envs(unset).exec();
        Err(error).with_context(|| format!("cannot run {}", path.display()))
    }
}

/// The first of Coracle's kubeconfigs that this user can read. `None` leaves the choice to kubectl.
fn find_kubeconfig(args: &[OsString], configured: Option<KubeconfigSettings>) -> Result<Option<PathBuf>> {
    let home = env::home_dir().unwrap_or_default();
    let (system, own) = (User::Root.kubeconfig(), User::Other { home: home.clone() }.kubeconfig());
    let readable = configured
        .map(|settings| settings.path)
        .filter(|path| *path != own)
        .into_iter()
        .chain([system.clone(), own])
        .find(|path| File::open(path).is_ok());
    let is_local = |arg: &OsString| {
        let arg = arg.to_string_lossy();
        ["--kubeconfig", "--server", "--client", "--help", "help", "completion"]
            .iter()
            .any(|word| arg.starts_with(word))
    };
    let has_another =
        env::var_os("KUBECONFIG").is_some() || home.join(".kube/config").exists() || args.iter().any(is_local);
    if readable.is_none() && system.exists() && !has_another {
        bail!(
            "you may not read {}; use sudo, or start the server with --write-kubeconfig-group and -mode 640",
            system.display()
        );
    }
    Ok(readable)
}

/// The server's copy of the programs if there is one, and otherwise one in the user's cache.
fn ensure_programs(given: &Given, environment: &Environment) -> Result<Programs> {
    let bundle = Bundle::own()?;
    // A mistake in the server's settings must not take away the tools for finding it.
    let configured = coracle_config::load_data_dir(given, environment).ok().flatten();
    let mut data_dirs = configured.into_iter().chain([environment.user.data_dir(), User::Root.data_dir()]);
    if let Some(programs) = data_dirs.find_map(|dir| bundle.unpacked_in(&Layout::new(dir).bundles())) {
        return Ok(programs);
    }
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let shelf = cache
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("set HOME or XDG_CACHE_HOME")?
        .join("coracle/bin");
    if let Some(programs) = bundle.unpacked_in(&shelf) {
        return Ok(programs);
    }
    let programs = bundle.ensure_unpacked(&shelf)?;
    bundle.remove_unused(&shelf)?;
    Ok(programs)
}
