//! Imports image archives, each one once.
//!
//! What was imported is recorded as a label on the images themselves, so the record cannot outlive them.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use coracle_config::Layout;
use coracle_host::command::{self, CommandError};
use coracle_host::files::{self, At};
use coracle_host::watch::Arrivals;
use coracle_workflow::Report;
use tokio::process::Command;
use tracing::{debug, info, warn};

use crate::Error;

const DEADLINE: Duration = Duration::from_secs(3600);
/// The kubelet's garbage collection spares images with this label.
const PINNED: &str = "io.cri-containerd.pinned=pinned";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Packing {
    Plain,
    Gzip,
    Zstd,
}

fn packing(name: &str) -> Option<Packing> {
    let endings = [
        (".tar", Packing::Plain),
        (".tar.gz", Packing::Gzip),
        (".tgz", Packing::Gzip),
        (".tar.zst", Packing::Zstd),
        (".tzst", Packing::Zstd),
    ];
    endings.into_iter().find(|(ending, _)| name.to_lowercase().ends_with(ending)).map(|(_, packing)| packing)
}

#[derive(Clone)]
pub struct Images {
    pub(crate) ctr: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) snapshotter: &'static str,
}

impl Images {
    fn ctr(&self) -> Command {
        let mut ctr = Command::new(&self.ctr);
        ctr.env_clear().arg("--address").arg(Layout::containerd_socket()).args(["--namespace", "k8s.io", "images"]);
        ctr.env("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "true").stdin(Stdio::null());
        ctr
    }

    /// Imports `required` and the folder's archives. A bad one in the folder is reported, and holds up nothing else.
    pub(crate) async fn ensure_imported(&self, required: Option<&Path>) -> Result<(), Error> {
        let listing = command::run_with(self.ctr().arg("list"), "", DEADLINE).await?;
        if let Some(archive) = required {
            self.import(archive, Packing::Plain, &listing).await?;
        }
        for path in files::list(&self.dir)? {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            match packing(&file) {
                _ if file.starts_with('.') || path.is_dir() => {}
                None => warn!(%file, "skipped a file among the images; archives end in .tar, .tar.gz or .tar.zst"),
                Some(packing) => match self.import(&path, packing, &listing).await {
                    Ok(Imported::Now) => info!(%file, "imported an image archive"),
                    Ok(Imported::Earlier) => debug!(%file, "an image archive is already in place"),
                    Err(error) => warn!(%file, error = %Report(&error), "cannot import an image archive; replace it"),
                },
            }
        }
        Ok(())
    }

    /// Imports archives as they arrive. Runs until it is dropped.
    pub async fn follow(self, arrivals: Arrivals) -> Result<Infallible, Error> {
        loop {
            arrivals.next().await?;
            if let Err(error) = self.ensure_imported(None).await {
                warn!(error = %Report(&error), "cannot look for new image archives");
            }
        }
    }

    async fn import(&self, archive: &Path, packing: Packing, listing: &str) -> Result<Imported, Error> {
        let found = fs::metadata(archive).at("read", archive)?;
        let identity = format!("{} {} {}.{}", archive.display(), found.len(), found.mtime(), found.mtime_nsec());
        let label = format!("io.coracle.archive={}", &coracle_pki::sha256_hex(identity.as_bytes())[..32]);
        if listing.contains(&label) {
            return Ok(Imported::Earlier);
        }
        let file = File::open(archive).at("read", archive)?;
        let tar: Box<dyn Read + Send> = match packing {
            Packing::Plain => Box::new(file),
            Packing::Gzip => Box::new(flate2::read::MultiGzDecoder::new(file)),
            Packing::Zstd => Box::new(zstd::Decoder::new(file).at("read", archive)?),
        };
        let (reader, writer) = io::pipe().at("read", archive)?;
        let feed = tokio::task::spawn_blocking(move || io::copy(&mut { tar }, &mut { writer }));
        // The command holds the pipe's reading end, and must be gone before the feeder can see that ctr has.
        let imported = {
            let mut ctr = self.ctr();
            ctr.args([
                "import",
                "--local",
                "--sync-fs",
                "--snapshotter",
                self.snapshotter,
                "--label",
                PINNED,
                "--label",
                &label,
                "-",
            ]);
            command::run_with(ctr.stdin(reader), "", DEADLINE).await
        };
        match (imported, feed.await.map_err(io::Error::other).flatten()) {
            (_, Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).at("read", archive)?,
            (Ok(output), _) if output.trim().is_empty() => {
                let message = "the archive names no image; save it by name and tag, not by id".to_owned();
                Err(CommandError::Failed { program: "ctr".to_owned(), message })?
            }
            (imported, _) => Ok(imported.map(|_| Imported::Now)?),
        }
    }
}

enum Imported {
    Now,
    Earlier,
}
