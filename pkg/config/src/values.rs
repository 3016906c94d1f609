//! Merges the sources of settings into one text value, or list of them, per setting.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{self, Path, PathBuf};

use crate::catalog::{self, Setting, Shape};
use crate::{CONFIG_DIR, Environment, Error, Given, file};

/// Where a value came from. Later variants take precedence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Variable(String),
    File { path: PathBuf, line: usize },
    Flag(&'static str),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(name) => write!(f, "the variable {name}"),
            Self::File { path, line } => write!(f, "{}, line {line}", path.display()),
            Self::Flag(name) => write!(f, "--{name}"),
        }
    }
}

pub struct Value {
    pub text: String,
    pub origin: Origin,
}

#[derive(Default)]
pub struct Values(BTreeMap<&'static str, Vec<Value>>);

impl Values {
    /// A flag beats the files, which beat `CORACLE_*`, which beats `K3S_*`. A repeatable flag adds to the files' list.
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        let mut values = Self::default();
        for path in settings_files(given, environment)? {
            for entry in file::parse(&path, &file::load_text(&path)?.unwrap_or_default())? {
                values.apply(entry)?;
            }
        }
        values.apply_outside_files(given, environment);
        Ok(values)
    }

    pub fn of_flags(given: &Given) -> Self {
        let mut values = Self::default();
        given.0.iter().for_each(|(setting, text)| values.add(setting, text, &Origin::Flag(setting.name)));
        values
    }

    pub fn apply(&mut self, entry: file::Entry) -> Result<(), Error> {
        let refuse = |problem| Error::at(&entry.origin, problem);
        let setting = catalog::find(&entry.key).map_err(refuse)?;
        let name = setting.name;
        if name == "config" {
            return Err(refuse("a settings file cannot name another; put that one in the drop-in folder".into()));
        }
        let held = self.0.entry(name).or_default();
        if !entry.appends {
            held.clear();
        }
        if matches!(setting.shape, Shape::Switch | Shape::Single) && held.len() + entry.values.len() > 1 {
            return Err(refuse(format!("`{name}` takes one value; write `{name}: VALUE`")));
        }
        entry.values.iter().for_each(|text| self.add(&setting, text, &entry.origin));
        Ok(())
    }

    fn apply_outside_files(&mut self, given: &Given, environment: &Environment) {
        for (setting, text) in &given.0 {
            self.add(setting, text, &Origin::Flag(setting.name));
        }
        for setting in catalog::all() {
            if let Some((name, text)) = setting.env.and_then(|suffix| environment.find(suffix))
                && self.all(setting.name).is_empty()
            {
                self.add(&setting, text, &Origin::Variable(name));
            }
        }
    }

    /// An empty value counts as none, which is what templates that fill in an unset variable mean by it.
    fn add(&mut self, setting: &Setting, text: &str, origin: &Origin) {
        let held = self.0.entry(setting.name).or_default();
        if matches!(setting.shape, Shape::Switch | Shape::Single) {
            held.clear();
        }
        let pieces = text.split(|c| c == ',' && setting.shape == Shape::List).map(str::trim);
        held.extend(
            pieces.filter(|text| !text.is_empty()).map(|text| Value { text: text.into(), origin: origin.clone() }),
        );
    }

    /// Fails on the first setting that asks for something which Coracle cannot do.
    pub fn refuse_unsupported(&self) -> Result<(), Error> {
        for setting in catalog::refused() {
            let asked = setting.shape != Shape::Switch || self.switch(setting.name)?;
            if let Some(value) = self.all(setting.name).first().filter(|_| asked) {
                return Err(Error::at(&value.origin, format!("`{}` is not supported: {}", setting.name, setting.help)));
            }
        }
        Ok(())
    }

    /// Whether `switch` is on. If so, the settings that it makes meaningless are refused.
    pub fn turned_off(&self, switch: &str, dependents: &[&str]) -> Result<bool, Error> {
        let is_off = self.switch(switch)?;
        match dependents.iter().find_map(|name| Some((name, self.all(name).first()?))).filter(|_| is_off) {
            Some((name, value)) => {
                Err(Error::at(&value.origin, format!("`{name}` has no effect with `{switch}`; remove one of them")))
            }
            None => Ok(is_off),
        }
    }

    pub fn all(&self, name: &str) -> &[Value] {
        debug_assert!(catalog::all().any(|setting| setting.name == name), "{name} is not in the catalog");
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.all(name).last().map(|value| value.text.clone())
    }

    /// Where the first of these settings that has a value got it.
    pub fn origin(&self, names: &[&'static str]) -> Origin {
        let given = names.iter().find_map(|name| self.all(name).last());
        given.map_or(Origin::Flag(names.first().copied().unwrap_or_default()), |value| value.origin.clone())
    }

    /// Parses each value. `parse` describes what it expected.
    pub fn list<T, E: fmt::Display>(&self, name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, Error> {
        let parse = |Value { text, origin }: &Value| {
            parse(text).map_err(|problem| Error::at(origin, format!("`{text}` is not a valid {name}: {problem}")))
        };
        self.all(name).iter().map(parse).collect()
    }

    pub fn one<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        Ok(self.list(name, parse)?.pop())
    }

    pub fn switch(&self, name: &str) -> Result<bool, Error> {
        let parse = |text: &str| match text.to_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
            "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
            _ => Err("write true or false"),
        };
        Ok(self.one(name, parse)?.unwrap_or(false))
    }

    pub fn path(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.one(name, |text| match text.starts_with('~') {
            true => Err("only a shell expands `~`; write the full path".to_owned()),
            false => path::absolute(text).map_err(|error| error.to_string()),
        })
    }
}

fn settings_files(given: &Given, environment: &Environment) -> Result<Vec<PathBuf>, Error> {
    let mut outside = Values::default();
    outside.apply_outside_files(given, environment);
    let Some(named) = outside.path("config")? else {
        return file::with_drop_ins(&Path::new(CONFIG_DIR).join("config.yaml"));
    };
    let found = file::with_drop_ins(&named)?;
    if found.is_empty() {
        let problem = format!("there is no file {}; create it, or correct the path", named.display());
        return Err(Error::at(&outside.origin(&["config"]), problem));
    }
    Ok(found)
}
