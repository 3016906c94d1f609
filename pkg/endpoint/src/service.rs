//! What the gRPC services share.

use std::sync::Arc;

use coracle_store::{Error, Revision, Store};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use crate::generated::etcdserverpb as pb;
use crate::status;

/// There is no Raft, but tools expect a term.
pub(crate) const TERM: u64 = 1;

pub(crate) type Reply<T> = Result<Response<T>, Status>;
pub(crate) type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Service {
    pub store: Store,
    /// Where clients reach this endpoint.
    pub url: Arc<str>,
    stop: CancellationToken,
}

impl Service {
    pub fn new(store: Store, url: String, stop: CancellationToken) -> Self {
        Self { store, url: url.into(), stop }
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
