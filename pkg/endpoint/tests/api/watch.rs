use etcd_client::{DeleteOptions, EventType, Txn, TxnOp, WatchFilterType, WatchOptions, WatchResponse, WatchStream};

use crate::fixture::{Server, eventually, revision, show};

async fn receive(stream: &mut WatchStream) -> WatchResponse {
    eventually(stream.message()).await.expect("the stream is well").expect("the stream is open")
}

/// A line for each event, or one for a response without events.
fn lines(response: &WatchResponse) -> Vec<String> {
    let (id, at) = (response.watch_id(), revision(response.header()));
    if response.events().is_empty() {
        return vec![match (response.created(), response.canceled(), response.compact_revision()) {
            (true, false, _) => format!("{id} created at {at}"),
            (true, true, _) => format!("{id} refused: {}", response.cancel_reason()),
            (false, true, 0) => format!("{id} canceled"),
            (false, true, compacted) => format!("{id} compacted to {compacted}"),
            (false, false, _) => format!("{id} progress {at}"),
        }];
    }
    let events = response.events().iter().map(|event| {
        let kind = if event.event_type() == EventType::Put { "put" } else { "delete" };
        let prev = event.prev_kv().map(|kv| format!(" was {}", show(kv))).unwrap_or_default();
        format!("{id} {kind} {}{prev}", show(event.kv().expect("an event has a key")))
    });
    events.collect()
}

async fn expect(stream: &mut WatchStream, expected: &[&str]) {
    let mut seen = Vec::new();
    while seen.len() < expected.len() {
        seen.extend(lines(&receive(stream).await));
    }
    assert_eq!(seen, expected);
}

async fn watch(server: &Server, key: &str, options: WatchOptions) -> WatchStream {
    let mut client = server.client.watch_client().max_decoding_message_size(64 << 20);
    client.watch(key, Some(options)).await.expect("the stream opens")
}

fn from(start: i64) -> WatchOptions {
    WatchOptions::new().with_prefix().with_prev_key().with_start_revision(start)
}

#[tokio::test]
async fn past_and_live_events_come_in_order_with_what_they_replaced() {
    let server = Server::start().await;
    server.put("/a", "1").await;
    server.put("/a", "2").await;
    let mut stream = watch(&server, "/", from(2)).await;
    expect(&mut stream, &["0 created at 3", "0 put /a=1@2", "0 put /a=2@3 was /a=1@2"]).await;
    server.put("0", "outside").await;
    server.kv().delete("/a", None).await.unwrap();
    server.put("/a", "3").await;
    expect(&mut stream, &["0 delete /a=@5 was /a=2@3", "0 put /a=3@6"]).await;
}

#[tokio::test]
async fn a_watch_starts_after_its_creation_or_waits_for_its_revision() {
    let server = Server::start().await;
    server.put("k", "before").await;
    let (mut now, mut later) = (watch(&server, "k", WatchOptions::new()).await, watch(&server, "k", from(5)).await);
    expect(&mut now, &["0 created at 2"]).await;
    expect(&mut later, &["0 created at 2"]).await;
    for key in ["k", "kk", "k"] {
        server.put(key, "v").await;
    }
    expect(&mut now, &["0 put k=v@3", "0 put k=v@5"]).await;
    expect(&mut later, &["0 put k=v@5 was k=v@3"]).await;
}

#[tokio::test]
async fn creations_are_answered_in_order() {
    let server = Server::start().await;
    let mut stream = watch(&server, "a", from(0)).await;
    let named = || WatchOptions::new().with_watch_id(1);
    for options in [from(-1), named(), named(), WatchOptions::new().with_range("a"), from(0)] {
        stream.watch("b", Some(options)).await.unwrap();
    }
    for id in [404, 1, 2] {
        stream.cancel(id).await.unwrap();
    }
    let answers = [
        "0 created at 1",
        "-1 refused: etcdserver: mvcc: required revision has been compacted",
        "1 created at 1",
        "-1 refused: mvcc: duplicate watch ID provided on the WatchStream",
        "-1 refused: mvcc: watcher range is empty",
        "2 created at 1",
        "1 canceled",
        "2 canceled",
    ];
    expect(&mut stream, &answers).await;
    server.put("b", "unwatched").await;
    server.put("a", "v").await;
    expect(&mut stream, &["0 put a=v@3"]).await;
}

#[tokio::test]
async fn filters_drop_one_kind_of_event() {
    let server = Server::start().await;
    server.put("k", "1").await;
    server.kv().delete("k", None).await.unwrap();
    server.put("k", "2").await;
    let mut stream = watch(&server, "k", from(1).with_filters([WatchFilterType::NoDelete])).await;
    expect(&mut stream, &["0 created at 4", "0 put k=1@2", "0 put k=2@4"]).await;
    stream.watch("k", Some(from(1).with_filters([WatchFilterType::NoPut]))).await.unwrap();
    expect(&mut stream, &["1 created at 4", "1 delete k=@3 was k=1@2"]).await;
}

#[tokio::test]
async fn a_watch_can_start_at_the_compact_revision_but_not_below() {
    let server = Server::start().await;
    server.put("a", "1").await;
    server.put("b", "1").await;
    server.kv().delete("a", None).await.unwrap();
    server.put("b", "2").await;
    server.kv().compact(4, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    expect(&mut watch(&server, "", from(3)).await, &["0 created at 5", "0 compacted to 4"]).await;
    // The event at the compact revision has no predecessor, which the API server turns into an error.
    expect(&mut watch(&server, "", from(4)).await, &["0 created at 5", "0 delete a=@4", "0 put b=2@5 was b=1@3"]).await;
}

#[tokio::test]
async fn requested_progress_follows_all_events_and_waits_for_every_start() {
    let server = Server::start().await;
    server.put("/a", "v").await;
    server.put("other", "v").await;
    let mut stream = watch(&server, "/", from(1)).await;
    stream.request_progress().await.unwrap();
    expect(&mut stream, &["0 created at 3", "0 put /a=v@2", "-1 progress 3"]).await;

    stream.watch("/", Some(from(5))).await.unwrap();
    stream.request_progress().await.unwrap();
    stream.watch("/", Some(from(0))).await.unwrap();
    expect(&mut stream, &["1 created at 3", "2 created at 3"]).await;
    server.put("other", "v").await;
    server.put("other", "v").await;
    expect(&mut stream, &["-1 progress 5"]).await;
}

#[tokio::test]
async fn an_idle_watch_that_opted_in_is_told_of_progress() {
    let server = Server::start().await;
    let mut stream = watch(&server, "/", from(0).with_progress_notify()).await;
    expect(&mut stream, &["0 created at 1", "0 progress 1"]).await;
    server.put("other", "v").await;
    expect(&mut stream, &["0 progress 2"]).await;
}

#[tokio::test]
async fn responses_are_cut_between_revisions_and_within_one_only_on_request() {
    let server = Server::start().await;
    for n in 0..6 {
        server.put(format!("/{n}"), vec![0; 800_000]).await;
    }
    server.kv().delete("/", Some(DeleteOptions::new().with_prefix())).await.unwrap();
    for (options, expected) in [(from(1), &[0, 2, 2, 2, 6][..]), (from(8).with_fragment(), &[0, 2, 2, 2])] {
        let mut stream = watch(&server, "/", options).await;
        for events in expected {
            assert_eq!(receive(&mut stream).await.events().len(), *events);
        }
    }
}

#[tokio::test]
async fn watches_go_on_after_the_client_has_finished_sending() {
    let server = Server::start().await;
    let (requests, mut responses) = watch(&server, "k", from(2)).await.split();
    drop(requests);
    assert!(responses.message().await.unwrap().unwrap().created());
    server.put("k", "v").await;
    assert_eq!(lines(&eventually(responses.message()).await.unwrap().unwrap()), ["0 put k=v@2"]);
}

#[tokio::test]
async fn a_key_changed_twice_in_a_revision_reports_what_it_was_before_that_revision() {
    let server = Server::start().await;
    server.put("k", "old").await;
    let ops = [TxnOp::put("k", "new", None), TxnOp::delete("k", Some(DeleteOptions::new().with_from_key()))];
    server.kv().txn(Txn::new().and_then(ops)).await.unwrap();
    let expected = ["0 created at 3", "0 put k=new@3 was k=old@2", "0 delete k=@3 was k=old@2"];
    expect(&mut watch(&server, "k", from(3)).await, &expected).await;
}
