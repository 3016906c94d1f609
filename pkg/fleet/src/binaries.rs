//! This release's binary for each architecture.

use std::path::{Path, PathBuf};

use coracle_admin::upgrade::digest_of;
use coracle_admin::upgrade::fetch::{self, ARCHITECTURE};
use coracle_bundle::{Bundle, Release};
use coracle_workflow::{Cause, Report};
use tempfile::TempDir;
use tokio::sync::OnceCell;
use tokio::task::block_in_place;

pub struct Binary {
    pub path: PathBuf,
    pub bytes: u64,
    pub digest: String,
    _download: Option<TempDir>,
}

impl Binary {
    fn load(path: PathBuf, download: Option<TempDir>) -> Result<Self, Cause> {
        let digest = digest_of(&path).ok_or_else(|| format!("cannot read {}", path.display()))?;
        Ok(Self { bytes: path.metadata()?.len(), digest, path, _download: download })
    }
}

pub struct Binaries<'a> {
    from: Option<&'a str>,
    own: Binary,
    /// There are two architectures. This one is fetched when a host needs it.
    other: OnceCell<Result<Binary, String>>,
}

impl<'a> Binaries<'a> {
    pub fn load(from: Option<&'a str>) -> Result<Self, Cause> {
        let own = std::env::current_exe()?;
        let whole = Bundle::open(&own)
            .map_err(|_| "this binary carries no bundle for the hosts; use one that scripts/package made");
        whole?.verify()?;
        Ok(Self { from, own: Binary::load(own, None)?, other: OnceCell::new() })
    }

    /// For the other architecture the version decides, so that a run with nothing to do needs no binary for it.
    pub fn is_ours(&self, architecture: &str, release: Release, digest: &str) -> bool {
        release == Release::own() && (architecture != ARCHITECTURE || digest == self.own.digest)
    }

    fn fetch(&self, architecture: &str) -> Result<Binary, Cause> {
        let (beside, folder) =
            (self.own.path.parent().unwrap_or(Path::new("/")).to_string_lossy(), tempfile::tempdir()?);
        let path = folder.path().join("coracle");
        fetch::fetch(self.from.unwrap_or(&beside), None, architecture, &path)?;
        Binary::load(path, Some(folder))
    }

    pub async fn ensure(&self, architecture: &str) -> Result<&Binary, Cause> {
        if architecture == ARCHITECTURE {
            return Ok(&self.own);
        }
        let explain = |error: Cause| format!("it needs this release's binary for {architecture}: {}", Report(&*error));
        let found =
            self.other.get_or_init(|| async { block_in_place(|| self.fetch(architecture)).map_err(explain) }).await;
        Ok(found.as_ref().map_err(String::clone)?)
    }
}
