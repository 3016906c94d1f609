//! The mount table.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::files::{At, FileError};

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    pub kind: String,
    pub options: Vec<String>,
}

/// Every mount, oldest first.
pub fn load() -> Result<Vec<Mount>, FileError> {
    let path = Path::new("/proc/self/mounts");
    Ok(parse(&fs::read(path).at("read", path)?))
}

pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    let line = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        Some(Mount {
            point: unescape(fields.next()?),
            kind: String::from_utf8_lossy(fields.next()?).into_owned(),
            options: String::from_utf8_lossy(fields.next()?).split(',').map(str::to_owned).collect(),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(line).collect()
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

/// The mount points strictly below any of `roots`, newest first, which is an order in which they can be unmounted.
/// A root that is a mount of its own, such as a data disk, is the administrator's and is left out.
pub fn below(mounts: &[Mount], roots: &[PathBuf]) -> Vec<PathBuf> {
    let inside = |point: &Path| roots.iter().any(|root| point != root && point.starts_with(root));
    mounts.iter().rev().map(|mount| mount.point.clone()).filter(|point| inside(point)).collect()
}

/// Lets mounts propagate between this namespace and the containers that ask for it.
pub fn share_all() -> Result<(), FileError> {
    let (root, none) = (Path::new("/"), None::<&str>);
    mount(none, root, none, MsFlags::MS_REC | MsFlags::MS_SHARED, none).at("share", root)
}

/// Unmounts at once, also what is busy or has lost its server.
pub fn ensure_unmounted(point: &Path) -> Result<(), FileError> {
    match umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        other => other.at("unmount", point),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mounts_inside_a_root_are_chosen_and_the_newest_comes_first() {
        let table =
            b"a /data ext4 rw 0 0\nb /data/my\\040pod tmpfs rw 0 0\nc /data2/x tmpfs rw 0 0\nd /data/y nfs rw 0 0\n";
        assert_eq!(below(&parse(table), &["/data".into()]), ["/data/y", "/data/my pod"].map(PathBuf::from));
    }
}
