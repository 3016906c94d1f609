use coracle_store::{Chunk, Error, KeyRange, Notice, Options, Put, PutOutcome, Range, Store, Watch};
use futures::future::join_all;
use tokio::task::JoinSet;

use crate::fixture::{Disk, eventually, everything, put, run, watch};

/// Every value has to come from the file.
fn uncached() -> Options {
    Options { cache_bytes: 0, ..Options::default() }
}

async fn increment(store: &Store) {
    loop {
        let kv = store.get(b"n").await.expect("a read").expect("the counter");
        let n: i64 = String::from_utf8_lossy(&kv.value).parse().expect("a number");
        if store.put_if(b"n", kv.mod_revision, (n + 1).to_string().into()).await.expect("a write") == PutOutcome::Stored
        {
            return;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_update_is_lost_and_no_read_fails_under_constant_collection() {
    let disk = Disk::new();
    let store = disk.open_with(uncached()).await;
    run(&store).await;
    put(&store, "n", "0").await;
    let mut clients = JoinSet::new();
    for _ in 0..8 {
        let store = store.clone();
        clients.spawn(async move {
            for _ in 0..25 {
                increment(&store).await;
                assert!(matches!(store.compact(store.revision()).await, Ok(_) | Err(Error::Compacted)));
            }
        });
    }
    eventually(clients.join_all()).await;
    assert_eq!(store.get(b"n").await.unwrap().unwrap().value, "200");
    assert_eq!(store.revision(), 202);
}

#[tokio::test]
async fn writes_of_one_batch_see_each_other_and_fail_alone() {
    let disk = Disk::new();
    let store = disk.open_with(uncached()).await;
    let put = |value: &'static str, lease| store.put(Put { lease, prev_kv: true, ..Put::new("k", value) });
    let kept = store.put(Put { ignore_value: true, ..Put::new("k", "") });
    let (first, refused, second, kept) = tokio::join!(biased; put("1", 0), put("x", 404), put("2", 0), kept);
    assert!(matches!(refused, Err(Error::LeaseNotFound)));
    let second = second.unwrap();
    assert_eq!((first.unwrap().revision, second.revision, kept.unwrap().revision), (2, 3, 4));
    assert_eq!(second.prev_kv.unwrap().value, "1");
    assert_eq!(store.get(b"k").await.unwrap().unwrap().value, "2");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_list_and_a_watch_from_it_miss_nothing_and_progress_is_never_early() {
    const LAST: i64 = 801;
    let disk = Disk::new();
    let store = disk.open_with(Options { cache_bytes: 8192, write_queue_bytes: 2048, ..Options::default() }).await;
    let mut tasks = JoinSet::new();
    for writer in 0..8 {
        let writing = store.clone();
        tasks.spawn(async move {
            for n in 0..100 {
                put(&writing, &format!("{writer}/{n}"), "v").await;
            }
        });
        let store = store.clone();
        tasks.spawn(async move {
            while store.revision() < writer * 80 {
                tokio::task::yield_now().await;
            }
            let listed = store.range(Range::new(everything())).await.unwrap();
            let mut seen = listed.revision;
            assert_eq!(i64::try_from(listed.kvs.len()).unwrap(), seen - 1);
            let mut stream = watch(&store, Watch { keys: everything(), start: seen + 1, ..Watch::default() }).await;
            stream.request_progress();
            while seen < LAST {
                let response = stream.next().await.unwrap();
                match response.notice {
                    Notice::Events { events, .. } => {
                        for event in events {
                            seen += 1;
                            assert_eq!(event.kv.mod_revision, seen);
                        }
                        stream.request_progress();
                    }
                    notice => assert_eq!((notice, response.revision), (Notice::StreamProgress, seen)),
                }
            }
        });
    }
    eventually(tasks.join_all()).await;
}

#[tokio::test]
async fn a_compaction_overtakes_a_stalled_watch_but_not_a_quiet_one() {
    let disk = Disk::new();
    let store = disk.open().await;
    run(&store).await;
    let mut stalled = watch(&store, Watch { keys: everything(), ..Watch::default() }).await;
    let mut quiet = watch(&store, Watch { keys: KeyRange::single("quiet"), ..Watch::default() }).await;
    join_all((0..9).map(|_| put(&store, "busy", "v"))).await;
    store.compact(10).await.unwrap();
    store.collected(10).await.unwrap();
    put(&store, "quiet", "v").await;

    assert_eq!(stalled.next().await.unwrap().notice, Notice::Compacted { id: 0, compact_revision: 10 });
    let Notice::Events { events, .. } = quiet.next().await.unwrap().notice else { panic!("no events") };
    assert_eq!(events.iter().map(|event| event.kv.mod_revision).collect::<Vec<_>>(), [11]);
}

#[tokio::test]
async fn a_scan_keeps_its_revision_until_a_compaction_passes_it() {
    let disk = Disk::new();
    let store = disk.open().await;
    for key in ["a", "b", "c"] {
        put(&store, key, vec![0; 600_000]).await;
    }
    let mut scan = store.scan(Range::new(everything())).await.unwrap();
    let revision = put(&store, "b", "newer").await;
    for expected in [2, 3] {
        let Some(Ok(Chunk::Part(kvs))) = scan.next().await else { panic!("no part") };
        assert_eq!(kvs.iter().map(|kv| kv.mod_revision).collect::<Vec<_>>(), [expected]);
    }
    store.compact(revision).await.unwrap();
    assert!(matches!(scan.next().await, Some(Err(Error::Compacted))));
    assert!(scan.next().await.is_none());
}

/// A connection stops polling a response whose client is not reading, wherever that response has got to.
#[tokio::test]
async fn reads_that_stall_halfway_hold_up_nobody() {
    let disk = Disk::new();
    let store = disk.open_with(Options { read_bytes: 1, ..uncached() }).await;
    put(&store, "k", "v").await;
    let mut stalled: Vec<_> = (0..8).map(|_| Box::pin(store.get(b"k"))).collect();
    for read in &mut stalled {
        assert!(futures::poll!(read).is_pending());
    }
    assert_eq!(store.get(b"k").await.unwrap().unwrap().value, "v");
}
