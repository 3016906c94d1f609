//! The settings as flags.

use clap::{Arg, ArgAction, ArgMatches, ValueHint};

use crate::catalog::{self, Setting, Shape};

/// The flags of `coracle server`. Refused ones are accepted here, unlisted, so that they can be refused with a reason.
pub fn server_flags() -> Vec<Arg> {
    let honoured = catalog::HONOURED
        .iter()
        .flat_map(|&(heading, settings)| settings.iter().map(move |setting| flag(setting).help_heading(heading)));
    honoured.chain(catalog::refused().map(|setting| flag(&setting).hide(true))).collect()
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
    /// `matches` must come from a command with all of [`server_flags`].
    pub fn from_matches(matches: &ArgMatches) -> Self {
        let values = |setting: Setting| {
            matches.get_many::<String>(setting.name).into_iter().flatten().map(move |value| (setting, value.clone()))
        };
        Self(catalog::all().flat_map(values).collect())
    }
}
