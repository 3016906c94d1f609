//! What the gRPC services share, and the routes to them.

use coracle_store::{Error, MAX_REQUEST_BYTES, Revision, Store};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Response, Status};

use crate::generated::etcdserverpb as pb;
use crate::status;

/// Room above the store's limit, so that an oversized write still gets etcd's own error.
pub(crate) const MAX_MESSAGE_BYTES: usize = MAX_REQUEST_BYTES + (512 << 10);
/// There is no Raft, but tools expect a term.
pub(crate) const TERM: u64 = 1;

pub(crate) type Reply<T> = Result<Response<T>, Status>;
pub(crate) type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Service {
    pub store: Store,
    stop: CancellationToken,
}

impl Service {
    pub fn routes(store: Store, stop: CancellationToken) -> Routes {
        let service = Self { store, stop };
        let limit = MAX_MESSAGE_BYTES;
        Routes::new(pb::kv_server::KvServer::new(service.clone()).max_decoding_message_size(limit))
            .add_service(pb::watch_server::WatchServer::new(service.clone()).max_decoding_message_size(limit))
            .add_service(pb::lease_server::LeaseServer::new(service.clone()).max_decoding_message_size(limit))
            .add_service(pb::maintenance_server::MaintenanceServer::new(service).max_decoding_message_size(limit))
            .prepare()
    }

    /// The store appears as a cluster whose only member has the cluster's ID.
    pub fn header(&self, revision: Revision) -> Option<pb::ResponseHeader> {
        let id = self.store.id();
        Some(pb::ResponseHeader { cluster_id: id, member_id: id, revision, raft_term: TERM })
    }

    /// Answers with `replies`, until the endpoint stops. They then end with an error on which clients reconnect.
    ///
    /// No task runs them: the connection pulls each one when its client has room, and drops them when it leaves.
    pub fn stream<T: Send + 'static>(
        &self,
        replies: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Reply<Replies<T>> {
        let stop = self.stop.child_token();
        let replies = replies.take_until(stop.clone().cancelled_owned());
        let farewell = stream::once(async move { stop.is_cancelled() })
            .filter_map(async |stopped| stopped.then(|| Err(status::from_store(Error::Stopped))));
        Ok(Response::new(replies.chain(farewell).boxed()))
    }
}
