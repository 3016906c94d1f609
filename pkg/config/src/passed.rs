//! Settings that one machine passes on to another.

use crate::catalog::{self, Setting, Shape};
use crate::file::Entry;
use crate::values::Values;
use crate::yaml::Fault;
use crate::{Environment, Error, Origin, ServerSettings, User};

/// It has no `Debug`, since it may be a secret.
#[derive(Clone)]
pub struct Passed {
    setting: Setting,
    pub values: Vec<String>,
    /// Where the user wrote it.
    pub line: usize,
}

impl Passed {
    /// The error says what may have been meant.
    pub fn new(key: &str, values: Vec<String>, line: usize) -> Result<Self, String> {
        Ok(Self { setting: catalog::find(key)?, values, line })
    }

    pub fn name(&self) -> &'static str {
        self.setting.name
    }

    /// Whether it adds to an earlier one, and does not replace it.
    pub fn is_list(&self) -> bool {
        matches!(self.setting.shape, Shape::List | Shape::Repeated)
    }

    pub fn is_for_agents(&self) -> bool {
        catalog::honoured()
            .any(|(heading, known)| known.name == self.name() && catalog::is_for_agents(heading, known.name))
    }

    pub fn is_for_snapshots(&self) -> bool {
        catalog::honoured().any(|(heading, known)| known.name == self.name() && heading == catalog::SNAPSHOTS)
    }

    /// Every fault that a server would find in these, but for those that depend on its machine.
    pub fn check(all: &[Self]) -> Vec<Fault> {
        let environment = Environment {
            variables: Default::default(),
            user: User::Other { home: "/".into() },
            hostname: "node".into(),
        };
        let mut left =
            Vec::from_iter(all.iter().filter(|passed| !["FILE", "DIR", "GROUP"].contains(&passed.setting.value)));
        let mut faults = Vec::new();
        loop {
            let mut values = Values::default();
            let applied = left.iter().try_for_each(|passed| {
                let origin = Origin::File { path: "".into(), line: passed.line };
                values.apply(Entry {
                    key: passed.name().into(),
                    appends: passed.is_list(),
                    values: passed.values.clone(),
                    origin,
                })
            });
            match applied.and_then(|()| ServerSettings::from_values(&values, &environment)) {
                Err(Error::Setting { origin: Origin::File { path, line }, problem }) if path.as_os_str().is_empty() => {
                    left.retain(|passed| passed.line != line);
                    faults.push(Fault { line, message: problem });
                }
                // A default that a setting has made wrong has no line. The server will name it.
                _ => return faults,
            }
        }
    }
}
