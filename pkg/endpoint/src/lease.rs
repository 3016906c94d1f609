//! The Lease service.

use coracle_store::{Error, LeaseId, LeaseStatus};
use futures::TryStreamExt;
use tonic::{Request, Response, Status, Streaming};

use crate::generated::etcdserverpb as pb;
use crate::service::{Replies, Reply, Service};
use crate::status::from_store;

impl Service {
    async fn renew(self, id: LeaseId) -> Result<pb::LeaseKeepAliveResponse, Status> {
        let (revision, ttl) = match self.store.renew_lease(id).await {
            Ok(lease) => (lease.revision, lease.ttl),
            Err(Error::LeaseNotFound) => (self.store.revision(), 0),
            Err(error) => return Err(from_store(error)),
        };
        Ok(pb::LeaseKeepAliveResponse { header: self.header(revision), id, ttl })
    }
}

#[tonic::async_trait]
impl pb::lease_server::Lease for Service {
    async fn lease_grant(&self, request: Request<pb::LeaseGrantRequest>) -> Reply<pb::LeaseGrantResponse> {
        let pb::LeaseGrantRequest { id, ttl } = request.into_inner();
        let lease = self.store.grant_lease(id, ttl).await.map_err(from_store)?;
        let header = self.header(lease.revision);
        Ok(Response::new(pb::LeaseGrantResponse { header, id: lease.id, ttl: lease.ttl, error: String::new() }))
    }

    async fn lease_revoke(&self, request: Request<pb::LeaseRevokeRequest>) -> Reply<pb::LeaseRevokeResponse> {
        let revision = self.store.revoke_lease(request.into_inner().id).await.map_err(from_store)?;
        Ok(Response::new(pb::LeaseRevokeResponse { header: self.header(revision) }))
    }

    type LeaseKeepAliveStream = Replies<pb::LeaseKeepAliveResponse>;

    async fn lease_keep_alive(
        &self,
        request: Request<Streaming<pb::LeaseKeepAliveRequest>>,
    ) -> Reply<Self::LeaseKeepAliveStream> {
        // A client renews all of its leases over one stream. Taking several at a time lets them share a commit.
        const IN_FLIGHT: usize = 64;
        let service = self.clone();
        self.stream(
            request.into_inner().map_ok(move |request| service.clone().renew(request.id)).try_buffered(IN_FLIGHT),
        )
    }

    async fn lease_time_to_live(
        &self,
        request: Request<pb::LeaseTimeToLiveRequest>,
    ) -> Reply<pb::LeaseTimeToLiveResponse> {
        let pb::LeaseTimeToLiveRequest { id, keys } = request.into_inner();
        let lease = self.store.lease(id, keys).await.map_err(from_store)?;
        let LeaseStatus { granted_ttl, remaining_ttl: ttl, keys } =
            lease.unwrap_or(LeaseStatus { granted_ttl: 0, remaining_ttl: -1, keys: Vec::new() });
        let header = self.header(self.store.revision());
        Ok(Response::new(pb::LeaseTimeToLiveResponse { header, id, ttl, granted_ttl, keys }))
    }

    async fn lease_leases(&self, _: Request<pb::LeaseLeasesRequest>) -> Reply<pb::LeaseLeasesResponse> {
        let ids = self.store.leases().await.map_err(from_store)?;
        let leases = ids.into_iter().map(|id| pb::LeaseStatus { id }).collect();
        Ok(Response::new(pb::LeaseLeasesResponse { header: self.header(self.store.revision()), leases }))
    }
}
