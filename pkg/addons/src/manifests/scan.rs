//! Finds the add-ons in the folder.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coracle_host::files::{self, FileError};

use super::Folder;

/// It also ends a loop of links.
const MAX_DEPTH: usize = 8;
const MAX_NAME: usize = 253;

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Apply,
    Remove,
    /// This other file has the same name, and each would prune the other's objects.
    Clash(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub order: Order,
    /// It differs after any change of the file.
    stamp: (u64, i64, i64),
}

/// The file's name up to its first dot, as in k3s, in the letters that an object's name may have.
fn addon_name(file: &str) -> String {
    let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let name: String = file.chars().take_while(|&c| c != '.').map(letter).take(MAX_NAME).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("unnamed").to_owned()
}

/// By add-on. `watch` is given each folder before it is read, and each link.
pub fn scan(
    folder: &Folder,
    watch: &mut dyn FnMut(&Path) -> Result<(), FileError>,
) -> Result<BTreeMap<String, Source>, FileError> {
    let (mut sources, mut pending) = (BTreeMap::<String, Source>::new(), vec![(folder.path.clone(), 0, false)]);
    while let Some((dir, depth, is_inside_disabled)) = pending.pop() {
        watch(&dir)?;
        for path in files::list(&dir)? {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let Some(found) = path.metadata().ok().filter(|_| !file.starts_with('.')) else { continue };
            let name = addon_name(&file);
            let is_disabled = is_inside_disabled || folder.disabled.iter().any(|disabled| addon_name(disabled) == name);
            let is_manifest = path
                .extension()
                .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|it| end.eq_ignore_ascii_case(it)));
            if found.is_dir() && depth < MAX_DEPTH {
                pending.push((path, depth + 1, is_disabled));
            } else if found.is_file() && is_manifest && (is_disabled || !dir.join(format!("{file}.skip")).exists()) {
                if path.is_symlink() {
                    watch(&path)?;
                }
                let order = match sources.remove(&name) {
                    Some(other) if other.order != Order::Remove && is_disabled => {
                        sources.insert(name, other);
                        continue;
                    }
                    Some(other) if other.order != Order::Remove => Order::Clash(other.path),
                    _ if is_disabled => Order::Remove,
                    _ => Order::Apply,
                };
                sources.insert(name, Source { path, order, stamp: (found.ino(), found.ctime(), found.ctime_nsec()) });
            }
        }
    }
    // The objects must go even if the file already has.
    for name in &folder.disabled {
        sources.entry(addon_name(name)).or_insert(Source {
            path: PathBuf::new(),
            order: Order::Remove,
            stamp: (0, 0, 0),
        });
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_chosen_as_k3s_chooses_them() {
        let dir = tempfile::tempdir().unwrap();
        let all = "My_App.v2.yaml .hidden.yaml notes.txt a.yml a.yml.skip off.yaml off.yaml.skip old/b.json new/c.json twin.yaml new/twin.json";
        all.split(' ').for_each(|file| files::ensure_file(&dir.path().join(file), b"", files::Access::PUBLIC).unwrap());
        let folder = Folder { path: dir.path().into(), disabled: ["off".into(), "old".into()].into() };
        let found = scan(&folder, &mut |_| Ok(())).unwrap();
        let shown =
            Vec::from_iter(found.iter().map(|(name, source)| format!("{name} {:.5}", format!("{:?}", source.order))));
        assert_eq!(shown, ["b Remov", "c Apply", "my-app Apply", "off Remov", "old Remov", "twin Clash"]);
    }
}
