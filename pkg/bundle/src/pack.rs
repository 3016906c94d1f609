//! Makes a bundle from a folder.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use coracle_host::files::{self, At, FileError};

use crate::format::{self, FORMAT, MANIFEST, Trailer, WINDOW_LOG};

/// Writes the bundle of `source` to `output`. The same files give the same bytes.
pub fn pack(source: &Path, output: &Path, level: i32) -> Result<(), FileError> {
    let paths = walk(source)?;
    let write = || -> io::Result<()> {
        let mut file = File::options().read(true).write(true).create(true).truncate(true).open(output)?;
        let mut encoder = zstd::Encoder::new(&file, level)?;
        // The programs repeat each other's libraries at great distances.
        encoder.long_distance_matching(true)?;
        encoder.window_log(WINDOW_LOG)?;
        encoder.multithread(std::thread::available_parallelism()?.get().try_into().unwrap_or(1))?;
        archive(source, &paths, encoder)?.finish()?;

        let length = file.stream_position()?;
        file.rewind()?;
        let trailer = Trailer { digest: format::digest(&file)?, length, format: FORMAT };
        file.write_all(&trailer.encode())
    };
    write().at("write", output)
}

fn walk(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut paths = Vec::new();
    for path in files::list(dir)? {
        let inside = if path.is_dir() && !path.is_symlink() { walk(&path)? } else { Vec::new() };
        paths.push(path);
        paths.extend(inside);
    }
    Ok(paths)
}

fn archive<W: Write>(source: &Path, paths: &[PathBuf], output: W) -> io::Result<W> {
    let name = |path: &Path| path.strip_prefix(source).map(Path::to_owned).map_err(io::Error::other);
    let mut manifest = String::new();
    for path in paths.iter().filter(|path| !path.is_dir()) {
        writeln!(manifest, "{} {}", fs::metadata(path)?.len(), name(path)?.display()).map_err(io::Error::other)?;
    }

    let mut builder = tar::Builder::new(output);
    builder.mode(tar::HeaderMode::Deterministic);
    builder.follow_symlinks(false);
    builder.sparse(false);
    let mut header = tar::Header::new_gnu();
    header.set_size(manifest.len() as u64);
    header.set_mode(0o644);
    builder.append_data(&mut header, MANIFEST, manifest.as_bytes())?;
    for path in paths {
        builder.append_path_with_name(path, name(path)?)?;
    }
    builder.into_inner()
}
