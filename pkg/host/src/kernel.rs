//! Facts about the kernel, and its settings.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use nix::sys::statvfs::statvfs;

use crate::command;
use crate::files::{At, FileError};

pub fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The major and minor version.
pub fn release() -> Option<(u32, u32)> {
    let name = nix::sys::utsname::uname().ok()?;
    let mut numbers = name.release().to_str()?.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub fn runs_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn sysctl_path(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(name)
}

/// Reads a setting such as `net/ipv4/ip_forward`. `None` means that this kernel has no such setting.
pub fn load_sysctl(name: &str) -> Option<String> {
    Some(fs::read_to_string(sysctl_path(name)).ok()?.trim().to_owned())
}

pub fn ensure_sysctl(name: &str, value: &str) -> Result<(), FileError> {
    if load_sysctl(name).as_deref() == Some(value) {
        return Ok(());
    }
    let path = sysctl_path(name);
    fs::write(&path, value).at("set", &path)
}

/// Asks for modules. Many kernels have them built in or cannot load any, so callers test for the feature afterwards.
pub async fn request_modules(modules: &[&str]) {
    let missing = modules.iter().copied().filter(|module| !Path::new("/sys/module").join(module).exists());
    let args: Vec<&str> = std::iter::once("-qa").chain(missing).collect();
    if let Some(modprobe) = command::find("modprobe").filter(|_| args.len() > 1) {
        let _ = command::run(&modprobe, &args, "").await;
    }
}

/// Whether overlay mounts can keep their layers under `dir`. They cannot on another overlay, as in a container.
pub fn supports_overlay_at(dir: &Path) -> bool {
    let known = fs::read_to_string("/proc/filesystems").unwrap_or_default();
    known.split_whitespace().any(|name| name == "overlay")
        && statfs(dir).is_ok_and(|found| found.filesystem_type() != OVERLAYFS_SUPER_MAGIC)
}

/// Whether a time service has told the kernel that it keeps the clock right.
#[expect(unsafe_code, reason = "neither nix nor rustix has adjtimex")]
pub fn clock_is_synchronised() -> bool {
    // SAFETY: the structure holds only integers, so all zeros is a value of it, and one that asks for no change.
    let state = unsafe { nix::libc::adjtimex(&mut std::mem::zeroed()) };
    (0..nix::libc::TIME_ERROR).contains(&state)
}

/// The bytes that are free where `path` is, or would be.
pub fn disk_free(path: &Path) -> Option<u64> {
    let disk = path.ancestors().find_map(|dir| statvfs(dir).ok())?;
    Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
}

/// The size in bytes of the file system that holds, or would hold, `path`.
pub fn disk_size(path: &Path) -> Option<u64> {
    let disk = path.ancestors().find_map(|dir| statvfs(dir).ok())?;
    Some(disk.blocks().saturating_mul(disk.fragment_size()))
}
