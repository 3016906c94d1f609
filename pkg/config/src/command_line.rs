//! The settings as flags.

use clap::{Arg, ArgAction, ArgMatches, ValueHint};

use crate::catalog::{self, Setting, Shape};

/// The flags of `coracle server`. Refused ones are accepted here, unlisted, so that they can be refused with a reason.
pub fn server_flags() -> Vec<Arg> {
    with_the_rest_hidden(|_, _| true)
}

pub fn agent_flags() -> Vec<Arg> {
    with_the_rest_hidden(catalog::is_for_agents)
}

/// For [`Layout::load`](crate::Layout::load).
pub fn data_dir_flags() -> Vec<Arg> {
    only(|_, name| ["config", "data-dir"].contains(&name))
}

pub fn token_flags() -> Vec<Arg> {
    only(|_, name| ["config", "data-dir", "token", "token-file"].contains(&name))
}

pub fn snapshot_flags() -> Vec<Arg> {
    let is_of_schedule =
        |name| ["etcd-disable-snapshots", "etcd-snapshot-schedule-cron", "etcd-snapshot-name"].contains(&name);
    let own = only(|heading, name| name == "node-name" || (heading == catalog::SNAPSHOTS && !is_of_schedule(name)));
    [data_dir_flags(), own].concat()
}

fn only(is_wanted: impl Fn(&'static str, &'static str) -> bool) -> Vec<Arg> {
    let wanted = catalog::honoured().filter(|(heading, setting)| is_wanted(heading, setting.name));
    wanted.map(|(heading, setting)| flag(&setting).help_heading(heading)).collect()
}

fn with_the_rest_hidden(is_shown: fn(&str, &str) -> bool) -> Vec<Arg> {
    let hidden = only(|heading, name| !is_shown(heading, name))
        .into_iter()
        .chain(catalog::refused().map(|setting| flag(&setting)));
    only(is_shown).into_iter().chain(hidden.map(|flag| flag.hide(true))).collect()
}

fn flag(setting: &Setting) -> Arg {
    let help = match setting.env {
        Some(env) => format!("{} [env: CORACLE_{env}]", setting.help),
        None => setting.help.to_owned(),
    };
    let hint = match setting.value {
        "FILE" => ValueHint::FilePath,
        "DIR" => ValueHint::DirPath,
        _ => ValueHint::Other,
    };
    let flag = Arg::new(setting.name).long(setting.name).short(setting.short).aliases(setting.alias).help(help);
    let flag = flag.value_name(setting.value).value_hint(hint).action(ArgAction::Append);
    match setting.shape {
        Shape::Switch => flag.num_args(0..=1).require_equals(true).default_missing_value("true"),
        Shape::Repeated => flag.allow_hyphen_values(true),
        Shape::Single | Shape::List => flag,
    }
}

/// The values that were given as flags. It has no `Debug`, since it may hold the token.
#[derive(Default)]
pub struct Given(pub(crate) Vec<(Setting, String)>);

impl Given {
    /// As `--config` would.
    pub fn of_file(path: &std::path::Path) -> Self {
        Self(Vec::from_iter(catalog::find("config").ok().map(|setting| (setting, path.display().to_string()))))
    }

    /// Whether a data dir or a settings file is named, here or by a variable.
    pub fn picks_installation(&self, environment: &crate::Environment) -> bool {
        self.0.iter().any(|(setting, _)| ["data-dir", "config"].contains(&setting.name))
            || environment.find("DATA_DIR").or(environment.find("CONFIG_FILE")).is_some()
    }

    pub fn from_matches(matches: &ArgMatches) -> Self {
        let values = |setting: Setting| {
            matches
                .try_get_many::<String>(setting.name)
                .into_iter()
                .flatten()
                .flatten()
                .map(move |value| (setting, value.clone()))
        };
        Self(catalog::all().flat_map(values).collect())
    }
}
