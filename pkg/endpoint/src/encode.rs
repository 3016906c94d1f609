//! The store's answers as etcd's messages.
//!
//! Headers here carry only a revision, as they do inside etcd's transactions. The service completes the outer one.

use coracle_store::{
    DeleteResponse, Event, EventKind, KeyValue, OpResponse, PutResponse, RangeResponse, Revision, TxnResponse,
};

use crate::generated::etcdserverpb::response_op::Response;
use crate::generated::{etcdserverpb as pb, mvccpb};

fn header(revision: Revision) -> Option<pb::ResponseHeader> {
    Some(pb::ResponseHeader { revision, ..Default::default() })
}

fn key_value(kv: KeyValue) -> mvccpb::KeyValue {
    let KeyValue { key, value, create_revision, mod_revision, version, lease } = kv;
    mvccpb::KeyValue { key, value, create_revision, mod_revision, version, lease }
}

pub(crate) fn key_values(kvs: Vec<KeyValue>) -> Vec<mvccpb::KeyValue> {
    kvs.into_iter().map(key_value).collect()
}

pub(crate) fn range(response: RangeResponse) -> pb::RangeResponse {
    let RangeResponse { revision, kvs, more, count } = response;
    pb::RangeResponse { header: header(revision), kvs: key_values(kvs), more, count: count.cast_signed() }
}

pub(crate) fn put(response: PutResponse) -> pb::PutResponse {
    pb::PutResponse { header: header(response.revision), prev_kv: response.prev_kv.map(key_value) }
}

pub(crate) fn delete(response: DeleteResponse) -> pb::DeleteRangeResponse {
    let DeleteResponse { revision, deleted, prev_kvs } = response;
    pb::DeleteRangeResponse { header: header(revision), deleted: deleted.cast_signed(), prev_kvs: key_values(prev_kvs) }
}

pub(crate) fn txn(response: TxnResponse) -> pb::TxnResponse {
    let responses = response.responses.into_iter().map(|op| match op {
        OpResponse::Range(response) => Response::ResponseRange(range(response)),
        OpResponse::Put(response) => Response::ResponsePut(put(response)),
        OpResponse::Delete(response) => Response::ResponseDeleteRange(delete(response)),
        // etcd leaves the header of a nested transaction empty.
        OpResponse::Txn(response) => Response::ResponseTxn(txn(TxnResponse { revision: 0, ..response })),
    });
    let responses = responses.map(|response| pb::ResponseOp { response: Some(response) }).collect();
    pb::TxnResponse { header: header(response.revision), succeeded: response.succeeded, responses }
}

pub(crate) fn event(event: Event) -> mvccpb::Event {
    let kind = match event.kind {
        EventKind::Put => mvccpb::event::EventType::Put,
        EventKind::Delete => mvccpb::event::EventType::Delete,
    };
    mvccpb::Event { r#type: kind.into(), kv: Some(key_value(event.kv)), prev_kv: event.prev_kv.map(key_value) }
}
