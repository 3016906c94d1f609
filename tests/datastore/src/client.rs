//! A gRPC client that sends exactly the messages that it is given, and never retries.

use std::net::SocketAddr;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::pb::request_op::Request as Op;
use crate::{PATIENCE, pb};

#[derive(Clone)]
pub struct Client(Grpc<Channel>);

pub fn everything() -> pb::RangeRequest {
    pb::RangeRequest { key: vec![0].into(), range_end: vec![0].into(), ..Default::default() }
}

/// The API server's update.
pub fn update(key: Bytes, expected: i64, value: Bytes) -> pb::TxnRequest {
    let compare = pb::Compare {
        target: pb::compare::CompareTarget::Mod.into(),
        key: key.clone(),
        target_union: Some(pb::compare::TargetUnion::ModRevision(expected)),
        ..Default::default()
    };
    let put = Op::RequestPut(pb::PutRequest { key: key.clone(), value, ..Default::default() });
    let get = Op::RequestRange(pb::RangeRequest { key, ..Default::default() });
    let [success, failure] = [put, get].map(|op| vec![pb::RequestOp { request: Some(op) }]);
    pb::TxnRequest { compare: vec![compare], success, failure }
}

pub fn revision(header: Option<pb::ResponseHeader>) -> i64 {
    header.expect("every answer has a header").revision
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().timeout(PATIENCE).connect_lazy();
        Self(Grpc::new(channel).max_decoding_message_size(usize::MAX))
    }

    async fn open<Q, A>(
        &self,
        method: &str,
        request: Request<impl futures::Stream<Item = Q> + Send + 'static>,
    ) -> Result<Streaming<A>, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut grpc = self.0.clone();
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(grpc
            .streaming(request, format!("/etcdserverpb.{method}").parse().unwrap(), ProstCodec::default())
            .await?
            .into_inner())
    }

    /// Every message of the answer to `Service/Method`.
    pub async fn all<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &str,
        request: Q,
    ) -> Result<Vec<A>, Status> {
        self.open(method, Request::new(stream::iter([request]))).await?.try_collect().await
    }

    pub async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &str,
        request: Q,
    ) -> Result<A, Status> {
        self.all(method, request).await?.pop().ok_or_else(|| Status::unavailable("there was no answer"))
    }

    pub async fn range(&self, request: pb::RangeRequest) -> Result<pb::RangeResponse, Status> {
        self.call("KV/Range", request).await
    }

    pub async fn get(&self, key: &str) -> Result<pb::RangeResponse, Status> {
        self.range(pb::RangeRequest { key: key.to_owned().into(), ..Default::default() }).await
    }

    /// Gives the revision.
    pub async fn put(&self, key: &str, value: impl Into<Bytes>) -> Result<i64, Status> {
        let request = pb::PutRequest { key: key.to_owned().into(), value: value.into(), ..Default::default() };
        Ok(revision(self.call::<_, pb::PutResponse>("KV/Put", request).await?.header))
    }

    pub async fn put_if(&self, key: &str, expected: i64, value: impl Into<Bytes>) -> Result<pb::TxnResponse, Status> {
        self.call("KV/Txn", update(key.to_owned().into(), expected, value.into())).await
    }

    pub async fn compact(&self, revision: i64) -> Result<pb::CompactionResponse, Status> {
        self.call("KV/Compact", pb::CompactionRequest { revision, physical: true }).await
    }

    /// Returns once the watch has been created. Like the API server's, it ends if the server is cut off.
    pub async fn watch(&self, create: pb::WatchCreateRequest) -> Result<Streaming<pb::WatchResponse>, Status> {
        let create = pb::WatchRequest { request_union: Some(pb::watch_request::RequestUnion::CreateRequest(create)) };
        let mut request = Request::new(stream::iter([create]).chain(stream::pending()));
        request.metadata_mut().insert("hasleader", "true".parse().unwrap());
        let mut responses: Streaming<pb::WatchResponse> = self.open("Watch/Watch", request).await?;
        responses
            .message()
            .await?
            .filter(|first| first.created)
            .ok_or_else(|| Status::unavailable("it was not created"))?;
        Ok(responses)
    }

    pub async fn watch_all(&self, start_revision: i64) -> Result<Streaming<pb::WatchResponse>, Status> {
        let pb::RangeRequest { key, range_end, .. } = everything();
        self.watch(pb::WatchCreateRequest { key, range_end, start_revision, ..Default::default() }).await
    }
}
