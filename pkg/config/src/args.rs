//! Flags for upstream programs, and the user's changes to them.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Error;
use crate::values::Values;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    /// `flag=value`
    Replace,
    /// `flag+=value`
    Append,
    /// `flag-=value`
    Prepend,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Override {
    pub flag: String,
    change: Change,
    value: String,
}

impl Override {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim_start_matches('-');
        let (flag, value) = text.split_once('=').unwrap_or((text, "true"));
        let (flag, change) = match (flag.strip_suffix('+'), flag.strip_suffix('-')) {
            (Some(flag), _) => (flag, Change::Append),
            (_, Some(flag)) => (flag, Change::Prepend),
            _ => (flag, Change::Replace),
        };
        if flag.is_empty() || !flag.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            return Err("write FLAG=VALUE, with no space around the `=`");
        }
        // The components read an underscore as a dash.
        Ok(Self { flag: flag.replace('_', "-"), change, value: value.to_owned() })
    }
}

/// The values of one `--kube-*-arg` setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides(pub(crate) Vec<Override>);

impl Overrides {
    /// The last value that the user gave for `flag`.
    pub fn get(&self, flag: &str) -> Option<&str> {
        self.0.iter().rfind(|given| given.flag == flag).map(|given| given.value.as_str())
    }
}

/// Reads a `--*-arg` setting. `reserved` are the flags, or their prefixes, that are refused, each with what to do instead.
pub(crate) fn overrides(values: &Values, name: &str, reserved: &[(&str, &str)]) -> Result<Overrides, Error> {
    let parse = |text: &str| {
        let given = Override::parse(text)?;
        match reserved
            .iter()
            .find(|(flag, _)| given.flag == *flag || (flag.ends_with('-') && given.flag.starts_with(flag)))
        {
            Some((_, instead)) => Err(format!("Coracle must set this flag itself; {instead}")),
            None => Ok(given),
        }
    };
    values.list(name, parse).map(Overrides)
}

/// The flags of a component that can be turned off.
pub(crate) fn optional(
    values: &Values,
    switch: &str,
    args: &str,
    reserved: &[(&str, &str)],
) -> Result<Option<Overrides>, Error> {
    if values.turned_off(switch, &[args])? { Ok(None) } else { overrides(values, args, reserved).map(Some) }
}

/// A program's flags. A flag with several values is repeated.
#[derive(Clone, Debug, Default)]
pub struct Args(BTreeMap<String, Vec<String>>);

impl Args {
    pub fn set(&mut self, flag: &str, value: impl ToString) -> &mut Self {
        self.0.insert(flag.to_owned(), vec![value.to_string()]);
        self
    }

    pub fn path(&mut self, flag: &str, path: impl AsRef<Path>) -> &mut Self {
        self.set(flag, path.as_ref().display())
    }

    pub fn join(&mut self, flag: &str, values: impl IntoIterator<Item: ToString>) -> &mut Self {
        self.set(flag, values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","))
    }

    pub fn get(&self, flag: &str) -> Option<&str> {
        self.0.get(flag)?.last().map(String::as_str)
    }

    pub fn add(&mut self, flag: &str, value: &str) -> &mut Self {
        self.0.entry(flag.to_owned()).or_default().push(value.to_owned());
        self
    }

    pub fn apply(&mut self, overrides: &Overrides) -> &mut Self {
        for given in overrides.0.iter().filter(|given| given.change == Change::Replace) {
            self.0.remove(&given.flag);
        }
        for Override { flag, change, value } in &overrides.0 {
            let values = self.0.entry(flag.clone()).or_default();
            values.insert(if *change == Change::Prepend { 0 } else { values.len() }, value.clone());
        }
        self
    }

    /// `--flag=value` words, sorted by flag.
    pub fn render(&self) -> Vec<String> {
        self.0.iter().flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag}={value}"))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(given: &[&str]) -> String {
        let overrides = Overrides(given.iter().map(|text| Override::parse(text).unwrap()).collect());
        Args::default().set("m", "ours").apply(&overrides).render().join(" ")
    }

    #[test]
    fn the_user_replaces_appends_or_prepends() {
        assert_eq!(check(&["m=a", "--m=b=c,d"]), "--m=a --m=b=c,d");
        assert_eq!(check(&["m+=a", "m-=b"]), "--m=b --m=ours --m=a");
        assert_eq!(check(&["z_z", "a="]), "--a= --m=ours --z-z=true");
    }

    #[test]
    fn a_space_in_place_of_the_equals_sign_is_refused() {
        assert!(Override::parse("--max-pods 20").is_err());
    }
}
