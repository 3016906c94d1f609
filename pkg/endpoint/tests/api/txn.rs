use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, PutOptions, Txn, TxnOp, TxnOpResponse, TxnResponse};
use futures::future::join_all;

use crate::fixture::{FUTURE, Server, assert_fails, revision, show, show_all};

fn summary(response: &TxnResponse) -> String {
    let ops = response.op_responses().into_iter().map(|op| match op {
        TxnOpResponse::Put(put) => format!("put({})", put.prev_key().map(show).unwrap_or_default()),
        TxnOpResponse::Get(get) => format!("get({})", show_all(get.kvs())),
        TxnOpResponse::Delete(delete) => format!("deleted {}({})", delete.deleted(), show_all(delete.prev_kvs())),
        TxnOpResponse::Txn(nested) => format!("[{}]", summary(&nested)),
    });
    format!("{}: {}", if response.succeeded() { "then" } else { "else" }, ops.collect::<Vec<_>>().join(" "))
}

async fn run(server: &Server, txn: Txn) -> String {
    let response = server.kv().txn(txn).await.expect("the transaction runs");
    format!("{} at {}", summary(&response), revision(response.header()))
}

/// The shape in which the API server creates, updates and deletes.
fn guarded(key: &str, mod_revision: i64, op: TxnOp) -> Txn {
    let unchanged = Compare::mod_revision(key, CompareOp::Equal, mod_revision);
    Txn::new().when([unchanged]).and_then([op]).or_else([TxnOp::get(key, None)])
}

#[tokio::test]
async fn only_a_change_takes_a_revision() {
    let server = Server::start().await;
    for (expected_revision, op, outcome) in [
        (0, TxnOp::put("k", "1", None), "then: put() at 2"),
        (0, TxnOp::put("k", "x", None), "else: get(k=1@2) at 2"),
        (2, TxnOp::put("k", "2", None), "then: put() at 3"),
        (2, TxnOp::delete("k", None), "else: get(k=2@3) at 3"),
        (3, TxnOp::delete("k", None), "then: deleted 1() at 4"),
        (3, TxnOp::delete("k", None), "else: get() at 4"),
        (0, TxnOp::delete("k", None), "then: deleted 0() at 4"),
        (0, TxnOp::put("k", "3", None), "then: put() at 5"),
    ] {
        assert_eq!(run(&server, guarded("k", expected_revision, op)).await, outcome);
    }
    let response = server.kv().get("k", None).await.unwrap();
    assert_eq!((response.kvs()[0].create_revision(), response.kvs()[0].version()), (5, 1));
}

#[tokio::test]
async fn each_of_many_concurrent_writes_gets_its_own_revision() {
    let server = Server::start().await;
    let revisions = join_all((0..300).map(|n| server.put(format!("{n:03}"), ""))).await;
    let stored = server.kv().get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
    assert_eq!(stored.kvs().iter().map(|kv| kv.mod_revision()).collect::<Vec<_>>(), revisions);
    assert_eq!(revision(stored.header()), 301);
}

#[tokio::test]
async fn one_api_server_wins_each_round_of_compaction() {
    let server = Server::start().await;
    let claim = |version, value| {
        let key = "compact_rev_key";
        let txn = Txn::new().when([Compare::version(key, CompareOp::Equal, version)]);
        run(&server, txn.and_then([TxnOp::put(key, value, None)]).or_else([TxnOp::get(key, None)]))
    };
    assert_eq!(claim(0, "0").await, "then: put() at 2");
    assert_eq!(claim(0, "0").await, "else: get(compact_rev_key=0@2) at 2");
    assert_eq!(claim(1, "2").await, "then: put() at 3");
    server.kv().compact(2, None).await.unwrap();
    assert_eq!(claim(1, "2").await, "else: get(compact_rev_key=2@3) at 3");
    assert_eq!(claim(2, "3").await, "then: put() at 4");
}

#[tokio::test]
async fn a_comparison_must_hold_for_every_key_of_its_range() {
    let server = Server::start().await;
    server.put("/a", "1").await;
    server.put("/b", "2").await;
    for (compare, holds) in [
        (Compare::value("/", CompareOp::Greater, "0").with_prefix(), true),
        (Compare::value("/", CompareOp::Less, "2").with_prefix(), false),
        (Compare::create_revision("/", CompareOp::NotEqual, 3).with_prefix(), false),
        (Compare::lease("/a", CompareOp::Equal, 0), true),
        (Compare::version("absent", CompareOp::Less, 1), true),
        (Compare::value("absent", CompareOp::Equal, ""), false),
        (Compare::value("absent", CompareOp::NotEqual, "x"), false),
    ] {
        let response = server.kv().txn(Txn::new().when([compare.clone()])).await.unwrap();
        assert_eq!(response.succeeded(), holds, "{compare:?}");
    }
}

#[tokio::test]
async fn operations_see_earlier_ones_but_nested_comparisons_do_not() {
    let server = Server::start().await;
    server.put("/a", "old").await;
    server.put("/b", "old").await;
    let all = || TxnOp::get("/", Some(GetOptions::new().with_prefix()));
    let txn = Txn::new().and_then([
        TxnOp::put("/a", "", Some(PutOptions::new().with_prev_key().with_ignore_value())),
        TxnOp::txn(guarded("/a", 2, TxnOp::put("/c", "new", None))),
        all(),
        TxnOp::delete("/b", Some(DeleteOptions::new().with_prev_key())),
        all(),
    ]);
    let expected = "then: put(/a=old@2) [then: put()] get(/a=old@4 /b=old@3 /c=new@4) deleted 1(/b=old@3) \
                    get(/a=old@4 /c=new@4) at 4";
    assert_eq!(run(&server, txn).await, expected);
}

#[tokio::test]
async fn a_transaction_that_fails_changes_nothing() {
    let server = Server::start().await;
    let ops = [TxnOp::put("k", "v", None), TxnOp::get("k", Some(GetOptions::new().with_revision(2)))];
    assert_fails(server.kv().txn(Txn::new().and_then(ops)).await, FUTURE);
    assert_eq!(run(&server, Txn::new().and_then([TxnOp::get("k", None)])).await, "then: get() at 1");
}
