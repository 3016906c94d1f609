use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use coracle_store::{Error, OpenError, Options, Put, PutOutcome, Store};

use crate::fixture::{Disk, list, put, skip};

async fn refusal(disk: &Disk) -> OpenError {
    let before = fs::read(disk.path()).expect("the file exists");
    let error = Store::open_sqlite(&disk.path(), Options::default()).await.err().expect("the file is refused");
    assert!(fs::read(disk.path()).expect("the file exists") == before, "a refused file is left as it was");
    error
}

#[tokio::test]
async fn only_the_owner_can_read_the_files() {
    let disk = Disk::new();
    let store = disk.open().await;
    put(&store, "k", "v").await;
    let files: Vec<_> = fs::read_dir(disk.path().parent().unwrap()).unwrap().map(Result::unwrap).collect();
    assert_eq!(files.len(), 5, "the database, its log, its shared memory, the lock and the reserve");
    for file in files {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{file:?}");
    }
}

#[tokio::test]
async fn put_if_stores_only_over_the_expected_revision() {
    let disk = Disk::new();
    let store = disk.open().await;
    assert_eq!(store.get(b"k").await.unwrap(), None);
    assert_eq!(store.put_if(b"k", 0, "first".into()).await.unwrap(), PutOutcome::Stored);
    assert_eq!(store.put_if(b"k", 0, "lost".into()).await.unwrap(), PutOutcome::Conflict);
    assert_eq!(store.put_if(b"k", 2, "s3cret".into()).await.unwrap(), PutOutcome::Stored);
    let kv = store.get(b"k").await.unwrap().unwrap();
    assert_eq!((&kv.value[..], kv.mod_revision), (&b"s3cret"[..], 3));
    assert!(!format!("{kv:?}").contains("s3cret"));
}

#[tokio::test]
async fn a_second_opener_is_refused_by_any_name_until_the_first_closes() {
    let disk = Disk::new();
    let first = disk.open().await;
    let alias = disk.path().with_file_name("alias");
    symlink(disk.path(), &alias).unwrap();
    for path in [disk.path(), alias] {
        assert!(matches!(Store::open_sqlite(&path, Options::default()).await, Err(OpenError::Locked { .. })));
    }
    first.close().await;
    assert!(matches!(first.get(b"k").await, Err(Error::Stopped)));
    assert!(matches!(first.put(Put::new("k", "v")).await, Err(Error::Stopped)));
    assert_eq!(disk.open().await.id(), first.id());
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let disk = Disk::new();
    disk.open().await.close().await;
    disk.execute("UPDATE coracle_meta SET format = 2");
    let message = refusal(&disk).await.to_string();
    assert!(message.contains("has format 2, and this version of Coracle reads only format 1"), "{message}");
}

#[tokio::test]
async fn the_files_of_other_programs_are_refused() {
    let disk = Disk::new();
    disk.execute("CREATE TABLE kine (id INTEGER)");
    assert!(matches!(refusal(&disk).await, OpenError::Foreign { .. }));
    fs::write(disk.path(), "not a database ".repeat(100)).unwrap();
    assert!(matches!(refusal(&disk).await, OpenError::Foreign { .. }));
}

#[tokio::test]
async fn a_damaged_row_is_refused() {
    for damage in ["UPDATE coracle_log SET kind = 99", "UPDATE coracle_log SET version = NULL"] {
        let disk = Disk::new();
        let store = disk.open().await;
        put(&store, "k", "v").await;
        store.close().await;
        disk.execute(damage);
        assert!(matches!(refusal(&disk).await, OpenError::Load { .. }));
    }
}

#[tokio::test]
async fn a_missing_folder_is_named() {
    let disk = Disk::new();
    let error = Store::open_sqlite(&disk.path().join("absent/db"), Options::default()).await.err().unwrap();
    assert!(error.to_string().contains("absent/db; check that its folder exists"), "{error}");
}

#[tokio::test]
async fn before_run_not_a_byte_changes_though_upkeep_is_due() {
    let disk = Disk::new();
    let store = disk.open().await;
    let lease = store.grant_lease(0, 2).await.unwrap().id;
    for _ in 0..3 {
        store.put(Put { lease, ..Put::new("k", "v") }).await.unwrap();
    }
    store.compact(4).await.unwrap();
    store.close().await;
    let before = fs::read(disk.path()).unwrap();

    let store = disk.open().await;
    skip(3600).await;
    // A write that changes nothing still takes the committer through a round.
    assert_eq!(store.put_if(b"k", 0, "v".into()).await.unwrap(), PutOutcome::Conflict);
    assert_eq!(list(&store).await.len(), 1);
    store.close().await;
    assert!(fs::read(disk.path()).unwrap() == before);
}
