//! The KV service.

use coracle_store::{Chunk, Error, Op};
use futures::{StreamExt, stream};
use tonic::{Request, Response, Status};

use crate::generated::etcdserverpb as pb;
use crate::limits::check_size;
use crate::service::{Replies, Reply, Service};
use crate::status::from_store;
use crate::{decode, encode};

#[tonic::async_trait]
impl pb::kv_server::Kv for Service {
    async fn range(&self, request: Request<pb::RangeRequest>) -> Reply<pb::RangeResponse> {
        let response = self.store.range(decode::range(request.into_inner())?).await.map_err(from_store)?;
        Ok(Response::new(pb::RangeResponse { header: self.header(response.revision), ..encode::range(response) }))
    }

    type RangeStreamStream = Replies<pb::RangeStreamResponse>;

    async fn range_stream(&self, request: Request<pb::RangeRequest>) -> Reply<Self::RangeStreamStream> {
        let request = decode::range(request.into_inner())?;
        if request.keys.start.is_empty() {
            return Err(from_store(Error::EmptyKey));
        }
        if request.is_sorted() {
            return Err(Status::unimplemented("RangeStream does not support custom sort orders"));
        }
        if request.is_filtered() {
            return Err(Status::unimplemented("RangeStream does not support revision filters"));
        }
        let scan = self.store.scan(request).await.map_err(from_store)?;
        let chunks = stream::unfold(scan, async |mut scan| Some((scan.next().await?, scan)));
        let service = self.clone();
        self.stream(chunks.map(move |chunk| {
            let response = match chunk.map_err(from_store)? {
                Chunk::Part(kvs) => pb::RangeResponse { kvs: encode::key_values(kvs), ..Default::default() },
                Chunk::Last(last) => pb::RangeResponse { header: service.header(last.revision), ..encode::range(last) },
            };
            Ok(pb::RangeStreamResponse { range_response: Some(response) })
        }))
    }

    async fn put(&self, request: Request<pb::PutRequest>) -> Reply<pb::PutResponse> {
        check_size(request.get_ref(), |put| Ok(Op::Put(decode::put(put)).into()))?;
        let response = self.store.put(decode::put(request.into_inner())).await.map_err(from_store)?;
        Ok(Response::new(pb::PutResponse { header: self.header(response.revision), ..encode::put(response) }))
    }

    async fn delete_range(&self, request: Request<pb::DeleteRangeRequest>) -> Reply<pb::DeleteRangeResponse> {
        check_size(request.get_ref(), |delete| Ok(Op::Delete(decode::delete(delete)).into()))?;
        let response = self.store.delete(decode::delete(request.into_inner())).await.map_err(from_store)?;
        let header = self.header(response.revision);
        Ok(Response::new(pb::DeleteRangeResponse { header, ..encode::delete(response) }))
    }

    async fn txn(&self, request: Request<pb::TxnRequest>) -> Reply<pb::TxnResponse> {
        check_size(request.get_ref(), decode::txn)?;
        let response = self.store.txn(decode::txn(request.into_inner())?).await.map_err(from_store)?;
        Ok(Response::new(pb::TxnResponse { header: self.header(response.revision), ..encode::txn(response) }))
    }

    async fn compact(&self, request: Request<pb::CompactionRequest>) -> Reply<pb::CompactionResponse> {
        let request = request.into_inner();
        let revision = self.store.compact(request.revision).await.map_err(from_store)?;
        if request.physical {
            self.store.collected(request.revision).await.map_err(from_store)?;
        }
        Ok(Response::new(pb::CompactionResponse { header: self.header(revision) }))
    }
}
