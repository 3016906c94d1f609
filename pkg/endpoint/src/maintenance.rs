//! The Maintenance and Cluster calls that etcd's tools use. The API server needs only `Status`.

use coracle_store::{Chunk, KeyRange, Range, RangeResponse};
use crc32fast::Hasher;
use prost::Message;
use tonic::{Request, Response, Status};

use crate::encode;

use crate::generated::etcdserverpb as pb;
use crate::generated::etcdserverpb::alarm_request::AlarmAction;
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

    /// The one alarm is a fact about the disk, so it can be neither raised nor cleared by hand.
    async fn alarm(&self, request: Request<pb::AlarmRequest>) -> Reply<pb::AlarmResponse> {
        let full = pb::AlarmMember { member_id: self.store.id(), alarm: pb::AlarmType::Nospace.into() };
        let alarms = Vec::from_iter(self.store.is_full().then_some(full));
        match request.into_inner().action() {
            AlarmAction::Activate => Err(Status::unimplemented("alarms cannot be raised by hand")),
            AlarmAction::Deactivate if !alarms.is_empty() => {
                Err(Status::failed_precondition("the disk is still full; the alarm ends by itself once space is freed"))
            }
            _ => Ok(Response::new(pb::AlarmResponse { header: self.header(self.store.revision()), alarms })),
        }
    }

    /// A checksum of the keys at one revision. It is equal on all servers of a database, but is not etcd's own, which
    /// covers the layout of its file.
    async fn hash_kv(&self, request: Request<pb::HashKvRequest>) -> Reply<pb::HashKvResponse> {
        let status = self.store.status().await.map_err(from_store)?;
        let hash_revision = Some(request.into_inner().revision).filter(|&at| at > 0).unwrap_or(status.revision);
        let everything = Range { revision: hash_revision, ..Range::new(KeyRange::new(&b"\0"[..], &b"\0"[..])) };
        let (mut scan, mut hasher) = (self.store.scan(everything).await.map_err(from_store)?, Hasher::new());
        while let Some(chunk) = scan.next().await {
            let (Chunk::Part(kvs) | Chunk::Last(RangeResponse { kvs, .. })) = chunk.map_err(from_store)?;
            encode::key_values(kvs).iter().for_each(|kv| hasher.update(&kv.encode_length_delimited_to_vec()));
        }
        let (header, compact_revision) = (self.header(status.revision), status.compact_revision);
        Ok(Response::new(pb::HashKvResponse { header, hash: hasher.finalize(), compact_revision, hash_revision }))
    }

    async fn defragment(&self, _: Request<pb::DefragmentRequest>) -> Reply<pb::DefragmentResponse> {
        self.store.defragment().await.map_err(from_store)?;
        Ok(Response::new(pb::DefragmentResponse { header: self.header(self.store.revision()) }))
    }
}

#[tonic::async_trait]
impl pb::cluster_server::Cluster for Service {
    /// Servers that share a database do not know each other, so each lists only itself.
    async fn member_list(&self, _: Request<pb::MemberListRequest>) -> Reply<pb::MemberListResponse> {
        let (id, client_ur_ls) = (self.store.id(), vec![self.url.to_string()]);
        let member = pb::Member { id, name: "coracle".to_owned(), client_ur_ls, ..Default::default() };
        Ok(Response::new(pb::MemberListResponse { header: self.header(0), members: vec![member] }))
    }
}
