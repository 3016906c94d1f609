//! Unary gRPC straight on HTTP/2. The load shares the machine with the server, so it must cost little.

use std::net::SocketAddr;

use bytes::{BufMut, Bytes};
use coracle_datastore_tests::client::{revision, update};
use coracle_datastore_tests::{PATIENCE, pb};
use h2::client::SendRequest;
use http::{Request, Uri};
use prost::Message;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// A flag and a length come before each message.
const PREFIX: usize = 5;

/// Random, so that no database can compress it.
pub fn value() -> Bytes {
    let mut value = vec![0; 1024];
    fastrand::fill(&mut value);
    value.into()
}

#[derive(Clone)]
pub struct Wire {
    sender: SendRequest<Bytes>,
    txn: Uri,
    range: Uri,
}

impl Wire {
    /// The connection ends with its last clone.
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let uri = |method| format!("http://{address}/etcdserverpb.KV/{method}").parse().unwrap();
        Self { sender, txn: uri("Txn"), range: uri("Range") }
    }

    async fn call<A: Message + Default>(&self, uri: &Uri, request: &impl Message) -> A {
        let mut body = Vec::with_capacity(PREFIX + request.encoded_len());
        body.put_u8(0);
        body.put_u32(request.encoded_len().try_into().unwrap());
        request.encode(&mut body).unwrap();
        let head = Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        let mut sender = self.sender.clone().ready().await.unwrap();
        let (response, mut stream) = sender.send_request(head.body(()).unwrap(), false).unwrap();
        stream.send_data(body.into(), true).unwrap();

        let (head, mut body) = timeout(PATIENCE, response).await.unwrap().unwrap().into_parts();
        let mut message = Vec::new();
        while let Some(data) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(data.len()).unwrap();
            message.extend_from_slice(&data);
        }
        let trailers = body.trailers().await.unwrap().unwrap_or(head.headers);
        assert!(trailers["grpc-status"] == "0", "{uri} failed: {trailers:?}");
        A::decode(&message[PREFIX..]).unwrap()
    }

    pub async fn txn(&self, request: &pb::TxnRequest) -> i64 {
        let answer: pb::TxnResponse = self.call(&self.txn, request).await;
        assert!(answer.succeeded, "a write was refused");
        revision(answer.header)
    }

    /// The API server's create, if `known` is zero, or its update. Gives the new revision.
    pub async fn write(&self, key: &Bytes, known: i64) -> i64 {
        let mut request = update(key.clone(), known, value());
        if known == 0 {
            request.failure.clear();
        }
        self.txn(&request).await
    }

    pub async fn range(&self, request: &pb::RangeRequest) -> pb::RangeResponse {
        self.call(&self.range, request).await
    }
}

/// The keys of one kind of object, in namespaces, as the API server names them.
pub const PODS: (&str, &str) = ("/registry/pods/", "/registry/pods0");

pub fn pod_key(number: usize) -> Bytes {
    format!("{}namespace-{}/pod-{number:07}", PODS.0, number % 100).into()
}
