//! Settings that are secrets.

use std::fmt;

use crate::values::{Value, Values};
use crate::{Environment, Error, Given, Origin, file};

/// A value that must stay out of logs and errors.
#[derive(Clone, PartialEq)]
pub struct Secret {
    text: String,
    pub origin: Origin,
}

impl Secret {
    pub(crate) fn new(text: &str, origin: Origin) -> Self {
        Self { text: text.to_owned(), origin }
    }

    pub(crate) fn of(value: &Value) -> Self {
        Self::new(&value.text, value.origin.clone())
    }

    /// The setting `direct`, or the contents of the file that `indirect` names, whichever has precedence.
    pub(crate) fn load(values: &Values, direct: &str, indirect: &'static str) -> Result<Option<Self>, Error> {
        let (given, file) = (values.all(direct).last(), values.all(indirect).last());
        if let Some(value) = given.filter(|given| file.is_none_or(|file| file.origin < given.origin)) {
            return Ok(Some(Self::of(value)));
        }
        let Some(path) = values.path(indirect)? else { return Ok(None) };
        let origin = values.origin(&[indirect]);
        match file::load_text(&path)?.as_deref().map(str::trim) {
            None | Some("") => {
                Err(Error::at(&origin, format!("{} is missing or empty; put the token in it", path.display())))
            }
            Some(text) => Ok(Some(Self::new(text, origin))),
        }
    }

    /// The token of a command's flags, settings file or environment.
    pub fn load_token(given: &Given, environment: &Environment) -> Result<Option<Self>, Error> {
        Self::load(&Values::load(given, environment)?, "token", "token-file")
    }

    pub fn expose(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
