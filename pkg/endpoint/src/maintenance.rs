//! The Maintenance service, of which the API server uses only `Status`.

use tonic::{Request, Response};

use crate::generated::etcdserverpb as pb;
use crate::service::{Reply, Service, TERM};
use crate::status::from_store;

/// The etcd release whose API this is. The API server decides from it whether progress requests can be trusted.
const ETCD_VERSION: &str = "3.7.0";

#[tonic::async_trait]
impl pb::maintenance_server::Maintenance for Service {
    async fn status(&self, _: Request<pb::StatusRequest>) -> Reply<pb::StatusResponse> {
        let status = self.store.status().await.map_err(from_store)?;
        Ok(Response::new(pb::StatusResponse {
            header: self.header(status.revision),
            version: ETCD_VERSION.to_owned(),
            storage_version: ETCD_VERSION.to_owned(),
            db_size: status.size_bytes,
            db_size_in_use: status.used_bytes,
            leader: self.store.id(),
            raft_index: status.log_position.cast_unsigned(),
            raft_applied_index: status.log_position.cast_unsigned(),
            raft_term: TERM,
            downgrade_info: Some(pb::DowngradeInfo::default()),
            ..Default::default()
        }))
    }
}
