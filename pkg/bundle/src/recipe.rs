//! A binary that cargo built has no bundle. It carries the pins and the scripts that make one, and runs them once.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use coracle_host::files::{self, Access, At};

use crate::release::PINS;
use crate::{Bundle, Error, format};

macro_rules! carried {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../../../", $path)))),*] };
}

const SCRIPT: &str = "scripts/lib/build-bundle";
const FILES: [(&str, &str); 15] = carried![
    "LICENSE",
    "cmd/kube/containerd.go",
    "cmd/kube/etcd.go",
    "cmd/kube/go.sum",
    "cmd/kube/helm/go.sum",
    "cmd/kube/kubernetes.go",
    "cmd/kube/main.go",
    "cmd/kube/runc/go.sum",
    "scripts/lib/build-bundle",
    "scripts/lib/bundle.sh",
    "scripts/lib/common.sh",
    "scripts/lib/images.sh",
    "scripts/lib/notices.sh",
    "scripts/lib/prerequisites.sh",
    "scripts/lib/upstream.sh",
];

fn recipe() -> impl Iterator<Item = (&'static str, &'static str)> {
    FILES.into_iter().chain(["cmd/kube/go.mod", "cmd/kube/runc/go.mod", "cmd/kube/helm/go.mod"].into_iter().zip(PINS))
}

/// Whether the file ends where its ELF image does. One that was cut short inside its bundle goes on.
fn is_bare(program: &Path) -> io::Result<bool> {
    let (file, mut header) = (File::open(program)?, [0; 64]);
    file.read_exact_at(&mut header, 0)?;
    let number =
        |at: usize, len: usize| header[at..at + len].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    // The section headers come last: their offset, their size and their count.
    Ok(file.metadata()?.len() <= number(0x28, 8).saturating_add(number(0x3a, 2) * number(0x3c, 2)))
}

/// The folder of this recipe, in the build scripts' cache.
fn workshop() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let digest = format::digest(recipe().map(|(_, text)| text).collect::<String>().as_bytes()).ok()?;
    Some(
        absolute("CORACLE_BUILD_CACHE")
            .or(Some(caches?.join("coracle")))?
            .join("recipes")
            .join(hex::encode(&digest[..8])),
    )
}

/// Where the bundle of a bare program is, or will be.
pub(crate) fn product(program: &Path) -> Option<PathBuf> {
    is_bare(program).ok()?.then(workshop)?.map(|dir| dir.join("bundle"))
}

/// Builds the running program's bundle if it has none, after calling `announce`. That takes many minutes.
pub fn ensure_built(announce: impl FnOnce(&Path)) -> Result<(), Error> {
    let running = Path::new("/proc/self/exe");
    let Some(bundle) = product(running).filter(|bundle| Bundle::open(bundle).is_err()) else { return Ok(()) };
    let dir = bundle.with_file_name("");
    announce(&dir);
    recipe().try_for_each(|(path, text)| files::ensure_file(&dir.join(path), text.as_bytes(), Access::PUBLIC))?;
    let mut script = Command::new("bash");
    script.arg(dir.join(SCRIPT)).arg(env::current_exe().at("find", running)?).arg(&bundle).current_dir(&dir);
    // A service has no HOME, which Go needs.
    script.envs(env::home_dir().map(|home| ("HOME", home))).stdin(Stdio::null()).stdout(io::stderr());
    for (name, _) in env::vars_os().filter(|(name, _)| coracle_host::command::is_private_variable(name)) {
        script.env_remove(name);
    }
    script.envs(dir.ancestors().nth(2).map(|cache| ("CORACLE_BUILD_CACHE", cache)));
    if script.status().at("run bash on", &dir.join(SCRIPT))?.success() { Ok(()) } else { Err(Error::Unbuilt) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recipe_has_all_of_the_go_program() {
        let sources = files::list(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../cmd/kube")).unwrap();
        for source in sources.iter().filter(|path| path.is_file()) {
            assert!(recipe().any(|(path, _)| source.ends_with(path)), "{} is missing", source.display());
        }
    }

    #[test]
    fn a_program_with_half_a_bundle_is_not_bare() {
        let (program, copy) = (env::current_exe().unwrap(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&copy, [std::fs::read(&program).unwrap(), vec![0]].concat()).unwrap();
        assert!(is_bare(&program).unwrap() && !is_bare(copy.path()).unwrap());
    }
}
