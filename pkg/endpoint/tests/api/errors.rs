use etcd_client::{DeleteOptions, Error, PutOptions, Txn, TxnOp};
use tonic::Code;

use crate::fixture::{Server, assert_fails};

fn puts(count: usize) -> Vec<TxnOp> {
    (0..count).map(|n| TxnOp::put(format!("k{n}"), "", None)).collect()
}

fn nested(ops: Vec<TxnOp>) -> TxnOp {
    TxnOp::txn(Txn::new().and_then(ops))
}

#[tokio::test]
async fn bad_requests_are_refused_in_the_words_of_etcd() {
    let server = Server::start().await;
    let put = |value, options| TxnOp::put("k", value, Some(options));
    let plain = || put("v", PutOptions::new());
    for (ops, message) in [
        (vec![TxnOp::put("", "v", None)], "key is not provided"),
        (vec![TxnOp::get("", None)], "key is not provided"),
        (vec![TxnOp::delete("", None)], "key is not provided"),
        (vec![put("", PutOptions::new().with_ignore_value())], "key not found"),
        (vec![put("v", PutOptions::new().with_ignore_lease())], "key not found"),
        (vec![put("v", PutOptions::new().with_ignore_value())], "value is provided"),
        (vec![put("v", PutOptions::new().with_ignore_lease().with_lease(1))], "lease is provided"),
        (puts(129), "too many operations in txn request"),
        (vec![nested(puts(128))], "too many operations in txn request"),
        (vec![plain(), plain()], "duplicate key given in txn request"),
        (vec![plain(), nested(vec![plain()])], "duplicate key given in txn request"),
        (
            vec![plain(), TxnOp::delete("a", Some(DeleteOptions::new().with_range("z")))],
            "duplicate key given in txn request",
        ),
        (vec![TxnOp::put("k", vec![0; 1536 << 10], None)], "request is too large"),
    ] {
        let result = server.kv().txn(Txn::new().and_then(ops)).await;
        assert_fails(result, (Code::InvalidArgument, &format!("etcdserver: {message}")));
    }
    assert_fails(server.kv().get("", None).await, (Code::InvalidArgument, "etcdserver: key is not provided"));
    assert_eq!(server.put("k", "v").await, 2, "none of them took a revision");
}

#[tokio::test]
async fn requests_at_the_limits_are_accepted() {
    let server = Server::start().await;
    let either_way = TxnOp::txn(Txn::new().and_then(puts(1)).or_else(puts(1)));
    for ops in [puts(128), vec![either_way], vec![TxnOp::delete("k0", None), TxnOp::delete("k0", None)]] {
        server.kv().txn(Txn::new().and_then(ops)).await.unwrap();
    }
    assert_eq!(server.put("k", vec![0; 1535 << 10]).await, 5);
}

#[tokio::test]
async fn a_message_over_the_transport_limit_is_refused_and_the_connection_lives_on() {
    let server = Server::start().await;
    let Err(Error::GRpcStatus(status)) = server.kv().put("k", vec![0; 3 << 20], None).await else { panic!("stored") };
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.message(), "grpc: received message larger than max (3145736 vs. 2097152)");
    assert_eq!(server.put("k", "v").await, 2);
}

#[tokio::test]
async fn other_calls_are_unimplemented() {
    let mut server = Server::start().await;
    for result in [server.client.auth_enable().await.map(drop), server.client.hash().await.map(drop)] {
        assert!(matches!(result, Err(Error::GRpcStatus(status)) if status.code() == Code::Unimplemented));
    }
}
