use etcd_client::{GetOptions, GetResponse, SortOrder, SortTarget};
use tonic::Code;

use crate::fixture::{COMPACTED, FUTURE, Server, assert_fails, revision, show_all};

fn summary(response: &GetResponse) -> String {
    let more = if response.more() { ", more" } else { "" };
    format!("[{}] of {}{more} at {}", show_all(response.kvs()), response.count(), revision(response.header()))
}

async fn get(server: &Server, key: &str, options: GetOptions) -> String {
    summary(&server.kv().get(key, Some(options)).await.expect("the read succeeds"))
}

/// The keys `/a` to `/c`, between two neighbours that no read of the prefix `/` may return. It is at revision 7.
async fn populated() -> Server {
    let server = Server::start().await;
    for (key, value) in [("/c", "1"), ("/a", "x"), ("/b", "3"), ("/a", "2"), (".", "out"), ("0", "out")] {
        server.put(key, value).await;
    }
    server
}

fn prefix() -> GetOptions {
    GetOptions::new().with_prefix()
}

#[tokio::test]
async fn an_empty_store_is_at_revision_one() {
    let server = Server::start().await;
    assert_eq!(get(&server, "/registry/health", GetOptions::new()).await, "[] of 0 at 1");
    assert_eq!(server.put("k", "v").await, 2);
    assert_eq!(get(&server, "/", prefix()).await, "[] of 0 at 2");
}

#[tokio::test]
async fn pages_keep_their_revision_and_count_what_is_left() {
    let server = populated().await;
    assert_eq!(get(&server, "/", prefix().with_limit(1)).await, "[/a=2@5] of 3, more at 7");
    server.kv().delete("/b", None).await.unwrap();
    server.put("/bb", "late").await;
    server.put("/d", "late").await;
    let page = || GetOptions::new().with_range("0").with_limit(1).with_revision(7);
    assert_eq!(get(&server, "/a\0", page()).await, "[/b=3@4] of 2, more at 10");
    assert_eq!(get(&server, "/b\0", page()).await, "[/c=1@2] of 1 at 10");
}

#[tokio::test]
async fn keys_are_bytes_in_byte_order() {
    let server = Server::start().await;
    for key in [&b"\xff"[..], b"a\0", b"a", b"B"] {
        server.put(key, "").await;
    }
    assert_eq!(get(&server, "\0", GetOptions::new().with_from_key()).await, r"[B=@5 a=@4 a\x00=@3 \xff=@2] of 4 at 5");
}

#[tokio::test]
async fn options_shape_the_result_but_not_the_count() {
    let server = populated().await;
    for (options, expected) in [
        (prefix().with_limit(3), "[/a=2@5 /b=3@4 /c=1@2] of 3 at 7"),
        (prefix().with_count_only().with_limit(1), "[] of 3 at 7"),
        (prefix().with_keys_only(), "[/a=@5 /b=@4 /c=@2] of 3 at 7"),
        (prefix().with_keys_only().with_revision(3), "[/a=@3 /c=@2] of 2 at 7"),
        (prefix().with_sort(SortTarget::Key, SortOrder::Descend).with_limit(1), "[/c=1@2] of 3, more at 7"),
        (prefix().with_sort(SortTarget::Value, SortOrder::Ascend).with_keys_only(), "[/c=@2 /a=@5 /b=@4] of 3 at 7"),
        (prefix().with_sort(SortTarget::Create, SortOrder::Descend), "[/b=3@4 /a=2@5 /c=1@2] of 3 at 7"),
        (prefix().with_sort(SortTarget::Version, SortOrder::Descend).with_limit(1), "[/a=2@5] of 3, more at 7"),
        (prefix().with_sort(SortTarget::Mod, SortOrder::Ascend).with_limit(1), "[/c=1@2] of 3, more at 7"),
        (prefix().with_max_mod_revision(2).with_limit(1), "[/c=1@2] of 3 at 7"),
        (prefix().with_min_create_revision(3).with_limit(1), "[/a=2@5] of 3, more at 7"),
        (GetOptions::new().with_range("."), "[] of 0 at 7"),
    ] {
        assert_eq!(get(&server, "/", options.clone()).await, expected, "{options:?}");
    }
}

#[tokio::test]
async fn the_compact_revision_is_the_oldest_that_can_be_read() {
    let server = populated().await;
    let physical = etcd_client::CompactionOptions::new().with_physical();
    assert_eq!(revision(server.kv().compact(4, Some(physical)).await.unwrap().header()), 7);
    assert_eq!(get(&server, "/", prefix().with_revision(4)).await, "[/a=x@3 /b=3@4 /c=1@2] of 3 at 7");
    assert_fails(server.kv().get("/", Some(prefix().with_revision(3))).await, COMPACTED);
    assert_fails(server.kv().get("/", Some(prefix().with_revision(8))).await, FUTURE);
    assert_fails(server.kv().compact(4, None).await, COMPACTED);
    assert_fails(server.kv().compact(8, None).await, FUTURE);
}

async fn stream(server: &Server, options: GetOptions) -> Result<Vec<GetResponse>, etcd_client::Error> {
    let mut stream = server.kv().get_stream("/", Some(options)).await?;
    let mut chunks = Vec::new();
    while let Some(chunk) = stream.message().await? {
        chunks.push(chunk);
    }
    Ok(chunks)
}

#[tokio::test]
async fn a_streamed_range_is_the_same_range_in_chunks() {
    let server = Server::start().await;
    for n in 0..9 {
        server.put(format!("/{n}"), vec![n; 200_000]).await;
    }
    for (options, expected_chunks) in [
        (prefix(), 3),
        (prefix().with_limit(4), 2),
        (prefix().with_revision(5), 2),
        (prefix().with_revision(1), 1),
        (prefix().with_keys_only(), 1),
        (prefix().with_count_only(), 1),
    ] {
        let whole = server.kv().get("/", Some(options.clone())).await.unwrap();
        let chunks = stream(&server, options).await.unwrap();
        assert_eq!(chunks.len(), expected_chunks);
        let (last, parts) = chunks.split_last().unwrap();
        assert!(parts.iter().all(|part| part.header().is_none() && !part.more() && part.count() == 0));
        assert_eq!((revision(last.header()), last.more(), last.count()), (10, whole.more(), whole.count()));
        let pairs = |kv: &etcd_client::KeyValue| (kv.key().to_vec(), kv.value().to_vec());
        assert!(chunks.iter().flat_map(GetResponse::kvs).map(pairs).eq(whole.kvs().iter().map(pairs)));
    }
    let keyless = server.kv().get_stream("", Some(GetOptions::new().with_min_mod_revision(1))).await.map(drop);
    assert_fails(keyless, (Code::InvalidArgument, "etcdserver: key is not provided"));
    assert_fails(stream(&server, prefix().with_revision(11)).await, FUTURE);
    assert_fails(
        stream(&server, prefix().with_sort(SortTarget::Key, SortOrder::Descend)).await,
        (Code::Unimplemented, "RangeStream does not support custom sort orders"),
    );
}
