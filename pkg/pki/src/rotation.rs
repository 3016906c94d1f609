//! Replaces a cluster's CAs.

use std::path::Path;

use coracle_host::files;
use time::OffsetDateTime;

use crate::{Authority, ClusterSecrets, Error, Role};

/// The secrets after a rotation.
pub struct Rotation {
    pub secrets: ClusterSecrets,
    pub changed: Vec<String>,
    /// The CAs under whose new root nothing that the old one issued is trusted.
    pub uprooted: Vec<Role>,
}

impl ClusterSecrets {
    /// With the files that `dir` has in place of these. Without a folder, everything is generated anew.
    pub fn rotated(&self, dir: Option<&Path>, now: OffsetDateTime) -> Result<Rotation, Error> {
        let mut next = match dir {
            Some(dir) => Self::adopt_or_generate(dir, now)?,
            None => Self::complete(Path::new(""), |_| Ok(None), now)?,
        };
        next.files.remove(Self::WRAPPING_SEED);
        for (name, text) in &self.files {
            let is_given = dir.map_or(Ok(true), |dir| files::load(&dir.join(name)).map(|found| found.is_some()))?;
            if !is_given || name == Self::WRAPPING_SEED {
                next.files.insert(name.clone(), text.clone());
            }
        }
        let changed = next.files.iter().filter(|(name, text)| self.files.get(*name) != Some(text));
        let changed: Vec<String> = changed.map(|(name, _)| name.clone()).collect();
        if changed.iter().any(|name| name == Self::SERVICE_KEY) {
            next.files.insert(Self::WRAPPING_SEED.to_owned(), self.wrapping_seed()?.to_owned());
            // The first key signs, and all verify. Running pods hold tokens from the old one.
            let (old, new) = (self.text(Self::SERVICE_KEY)?, next.text(Self::SERVICE_KEY)?);
            if dir.is_some() && !new.contains(old.trim()) {
                next.files.insert(Self::SERVICE_KEY.to_owned(), format!("{}\n{old}", new.trim_end()));
            }
        }
        let place = dir.unwrap_or(Path::new(""));
        let (before, after) = (self.authorities(place)?, next.authorities(place)?);
        let root = |authority: &Authority| authority.certificates().last().cloned();
        let uprooted = Role::ALL.into_iter().filter(|&role| root(before.get(role)) != root(after.get(role))).collect();
        Ok(Rotation { secrets: next, changed, uprooted })
    }
}
