#![expect(clippy::unwrap_used, reason = "tests fail by panicking")]

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use coracle_bundle::{Bundle, Error, pack};

/// A stand-in binary with a bundle that holds `sleep` under two names, and a note.
fn binary(dir: &Path, note: &str) -> PathBuf {
    let (source, output) = (dir.join(format!("source-{note}")), dir.join(format!("binary-{note}")));
    fs::create_dir_all(source.join("bin")).unwrap();
    fs::copy("/bin/sleep", source.join("bin/sleep")).unwrap();
    symlink("sleep", source.join("bin/nap")).unwrap();
    fs::write(source.join("note"), note).unwrap();
    pack(&source, &output, 1).unwrap();
    fs::write(&output, [b"executable".to_vec(), fs::read(&output).unwrap()].concat()).unwrap();
    output
}

#[test]
fn it_unpacks_once_and_again_if_a_file_was_cut_short() {
    let dir = tempfile::tempdir().unwrap();
    let (bundle, shelf) = (Bundle::open(&binary(dir.path(), "hello")).unwrap(), dir.path().join("shelf"));
    let programs = bundle.ensure_unpacked(&shelf).unwrap();
    assert_eq!(fs::metadata(programs.path("nap")).unwrap().mode() & 0o777, 0o755);

    let note = programs.root().join("note");
    fs::write(&note, "HELLO").unwrap();
    bundle.ensure_unpacked(&shelf).unwrap();
    assert_eq!(fs::read_to_string(&note).unwrap(), "HELLO", "it was unpacked a second time");

    fs::write(&note, "").unwrap();
    bundle.ensure_unpacked(&shelf).unwrap();
    assert_eq!(fs::read_to_string(&note).unwrap(), "hello");
}

#[test]
fn damage_anywhere_is_refused_before_anything_is_written() {
    let dir = tempfile::tempdir().unwrap();
    let (path, shelf) = (binary(dir.path(), "a"), dir.path().join("shelf"));
    let whole = fs::read(&path).unwrap();
    for position in [20, whole.len() / 2].into_iter().chain(whole.len() - 53..whole.len()) {
        let mut damaged = whole.clone();
        damaged[position] ^= 0x40;
        fs::write(&path, damaged).unwrap();
        assert!(Bundle::open(&path).and_then(|bundle| bundle.ensure_unpacked(&shelf)).is_err(), "byte {position}");
        assert!(!shelf.exists());
    }
    fs::write(&path, &whole[..whole.len() - 100]).unwrap();
    assert!(matches!(Bundle::open(&path), Err(Error::Missing(_))));
}

#[test]
fn an_old_bundle_stays_for_as_long_as_a_process_runs_from_it() {
    let dir = tempfile::tempdir().unwrap();
    let shelf = dir.path().join("shelf");
    let old = Bundle::open(&binary(dir.path(), "old")).unwrap().ensure_unpacked(&shelf).unwrap();
    let new = Bundle::open(&binary(dir.path(), "new")).unwrap();
    new.ensure_unpacked(&shelf).unwrap();

    let mut user = std::process::Command::new(old.path("sleep")).arg("600").spawn().unwrap();
    new.remove_unused(&shelf).unwrap();
    let kept = old.root().exists();
    user.kill().unwrap();
    user.wait().unwrap();
    assert!(kept);

    new.remove_unused(&shelf).unwrap();
    assert!(!old.root().exists() && new.unpacked_in(&shelf).is_some());
}
