//! Finds, checks and unpacks a bundle.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use coracle_host::files::{self, At, DirLock, FileError};
use coracle_host::process::Process;

use crate::format::{self, FORMAT, MANIFEST, TRAILER_LEN, Trailer, WINDOW_LOG};
use crate::{Error, Programs};

const NAME_BYTES: usize = 12;

#[derive(Debug)]
pub struct Bundle {
    path: PathBuf,
    file: File,
    start: u64,
    trailer: Trailer,
}

impl Bundle {
    /// The bundle behind the running program, even if its file has since been replaced, or the one that it built.
    pub fn own() -> Result<Self, Error> {
        let running = Path::new("/proc/self/exe");
        match crate::recipe::product(running).filter(|built| built.exists()) {
            Some(built) => Self::open(&built),
            None => Self::read(running, fs::read_link(running).at("read", running)?),
        }
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(path, path.to_owned())
    }

    fn read(source: &Path, path: PathBuf) -> Result<Self, Error> {
        let file = File::open(source).at("read", &path)?;
        let Some(end) = file.metadata().at("read", &path)?.len().checked_sub(TRAILER_LEN as u64) else {
            return Err(Error::Missing(path));
        };
        let mut bytes = [0; TRAILER_LEN];
        file.read_exact_at(&mut bytes, end).at("read", &path)?;
        let Some(trailer) = Trailer::decode(&bytes) else { return Err(Error::Missing(path)) };
        if trailer.format != FORMAT {
            return Err(Error::UnknownFormat { path, found: trailer.format });
        }
        let Some(start) = end.checked_sub(trailer.length) else { return Err(Error::Damaged(path)) };
        Ok(Self { path, file, start, trailer })
    }

    /// Whether it has the name of one.
    pub fn is_unpacked_folder(path: &Path) -> bool {
        hex::decode(path.file_name().unwrap_or_default().as_encoded_bytes())
            .is_ok_and(|bytes| bytes.len() == NAME_BYTES)
    }

    fn name(&self) -> String {
        hex::encode(&self.trailer.digest[..NAME_BYTES])
    }

    fn archive(&self) -> io::Result<impl Read> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(file.take(self.trailer.length))
    }

    /// This bundle's folder under `shelf`, if every file is there at its full size.
    pub fn unpacked_in(&self, shelf: &Path) -> Option<Programs> {
        let root = shelf.join(self.name());
        let manifest = fs::read_to_string(root.join(MANIFEST)).ok()?;
        let whole = |line: &str| {
            let (size, name) = line.split_once(' ')?;
            (fs::metadata(root.join(name)).ok()?.len() == size.parse::<u64>().ok()?).then_some(())
        };
        (!manifest.is_empty() && manifest.lines().all(|line| whole(line).is_some())).then_some(Programs { root })
    }

    /// Fails if [`Self::ensure_unpacked`] would find the bundle damaged. Writes nothing.
    pub fn check(&self, shelf: &Path) -> Result<(), Error> {
        if self.unpacked_in(shelf).is_some() { Ok(()) } else { self.verify() }
    }

    pub fn verify(&self) -> Result<(), Error> {
        if self.archive().and_then(format::digest).at("read", &self.path)? == self.trailer.digest {
            return Ok(());
        }
        Err(Error::Damaged(self.path.clone()))
    }

    /// Unpacks into `shelf`, unless that has been done. Blocks. Several processes may call it at once.
    pub fn ensure_unpacked(&self, shelf: &Path) -> Result<Programs, Error> {
        if let Some(programs) = self.unpacked_in(shelf) {
            return Ok(programs);
        }
        self.check(shelf)?;
        files::ensure_dir(shelf, 0o755)?;
        let _lock = DirLock::take_public(shelf)?;
        if let Some(programs) = self.unpacked_in(shelf) {
            return Ok(programs);
        }
        let (draft, root) = (shelf.join(".draft"), shelf.join(self.name()));
        files::ensure_absent(&draft)?;
        files::ensure_dir(&draft, 0o755)?;
        if let Err(error) = self.extract(&draft) {
            // The likely cause is a full disk, which half a bundle would keep full.
            files::ensure_absent(&draft)?;
            return Err(error).at("unpack the programs into", shelf)?;
        }
        files::ensure_absent(&root)?;
        fs::rename(&draft, &root).at("create", &root)?;
        files::sync_dir(shelf)?;
        Ok(Programs { root })
    }

    fn extract(&self, dir: &Path) -> io::Result<()> {
        let mut decoder = zstd::Decoder::new(self.archive()?)?;
        decoder.window_log_max(WINDOW_LOG)?;
        let mut archive = tar::Archive::new(decoder);
        archive.set_preserve_permissions(true);
        let mut written = vec![dir.to_owned()];
        for entry in archive.entries()? {
            let mut entry = entry?;
            if entry.unpack_in(dir)? && !entry.header().entry_type().is_symlink() {
                written.push(dir.join(entry.path()?));
            }
        }
        written.iter().try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Removes other bundles from `shelf`, except those that a process still runs from, as an old pod's shim does.
    /// Gives those processes.
    pub fn remove_unused(&self, shelf: &Path) -> Result<Vec<Process>, FileError> {
        let shelf = fs::canonicalize(shelf).at("list", shelf)?;
        let _lock = DirLock::take_public(&shelf)?;
        let is_other = |path: &PathBuf| Self::is_unpacked_folder(path) && !path.ends_with(self.name());
        let mut all = Vec::new();
        for other in files::list(&shelf)?.into_iter().filter(is_other) {
            let mut users = Process::all();
            users.retain(|process| process.executable().is_some_and(|path| path.starts_with(&other)));
            if users.is_empty() {
                files::ensure_absent(&other)?;
            }
            all.extend(users);
        }
        Ok(all)
    }
}
