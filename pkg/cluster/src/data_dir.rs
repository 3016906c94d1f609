//! Keeps a second server out of a data dir.

use coracle_config::Layout;
use coracle_host::files::{self, DirLock};
use coracle_workflow::Cause;

use crate::Error;

#[derive(Default)]
pub struct DataDir(Option<DirLock>);

impl DataDir {
    /// Writes nothing, so a data dir that does not exist stays unlocked until [`Self::ensure`].
    pub fn lock_if_present(&mut self, layout: &Layout) -> Result<(), Cause> {
        let private = layout.server();
        if self.0.is_none() && private.exists() {
            self.0 = Some(DirLock::try_take(&private)?.ok_or_else(|| Error::DataDirInUse(layout.root().to_owned()))?);
        }
        Ok(())
    }

    pub fn ensure(&mut self, layout: &Layout) -> Result<(), Cause> {
        files::ensure_dir(&layout.server(), 0o700)?;
        self.lock_if_present(layout)
    }
}
