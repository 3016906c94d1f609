//! Keeps a second server or agent out of a data dir.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use coracle_config::Layout;
use coracle_host::files::{self, DirLock};
use coracle_workflow::Cause;

use crate::Error;

#[derive(Default)]
pub struct DataDir(BTreeMap<PathBuf, DirLock>);

impl DataDir {
    /// Writes nothing, so a data dir that does not exist stays unlocked until [`Self::ensure`].
    pub fn lock_if_present(&mut self, layout: &Layout) -> Result<(), Cause> {
        // Not the data dir itself, which every user can open, and so lock.
        for private in [layout.server(), layout.agent()] {
            if !self.0.contains_key(&private) && private.exists() {
                let lock = DirLock::try_take(&private)?.ok_or_else(|| Error::DataDirInUse(layout.root().to_owned()))?;
                self.0.insert(private, lock);
            }
        }
        Ok(())
    }

    /// `private` is the server's folder or the agent's.
    pub fn ensure(&mut self, layout: &Layout, private: &Path) -> Result<(), Cause> {
        files::ensure_dir(private, 0o700)?;
        self.lock_if_present(layout)
    }
}
