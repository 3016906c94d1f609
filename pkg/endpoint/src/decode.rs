//! etcd's requests as the store's types.

use bytes::Bytes;
use coracle_store::{
    Compare, Delete, Error, KeyRange, Op, Operand, Put, Range, Relation, RevisionBounds, SortOrder, SortTarget, Txn,
    Watch,
};
use tonic::Status;

use crate::generated::etcdserverpb as pb;
use crate::generated::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use crate::generated::etcdserverpb::range_request;
use crate::generated::etcdserverpb::request_op::Request;
use crate::generated::etcdserverpb::watch_create_request::FilterType;
use crate::status;

/// `serializable` is dropped: it permits a stale answer, and does not ask for one.
pub(crate) fn range(request: pb::RangeRequest) -> Result<Range, Status> {
    let sort_order = match request.sort_order.try_into().map_err(|_| status::invalid_sort_option())? {
        range_request::SortOrder::None => SortOrder::None,
        range_request::SortOrder::Ascend => SortOrder::Ascend,
        range_request::SortOrder::Descend => SortOrder::Descend,
    };
    let sort_target = match request.sort_target.try_into().map_err(|_| status::invalid_sort_option())? {
        range_request::SortTarget::Key => SortTarget::Key,
        range_request::SortTarget::Version => SortTarget::Version,
        range_request::SortTarget::Create => SortTarget::CreateRevision,
        range_request::SortTarget::Mod => SortTarget::ModRevision,
        range_request::SortTarget::Value => SortTarget::Value,
    };
    Ok(Range {
        keys: KeyRange::new(request.key, request.range_end),
        revision: request.revision,
        limit: usize::try_from(request.limit).unwrap_or(0),
        sort_target,
        sort_order,
        keys_only: request.keys_only,
        count_only: request.count_only,
        mod_revisions: RevisionBounds { min: request.min_mod_revision, max: request.max_mod_revision },
        create_revisions: RevisionBounds { min: request.min_create_revision, max: request.max_create_revision },
    })
}

pub(crate) fn put(request: pb::PutRequest) -> Put {
    let pb::PutRequest { key, value, lease, prev_kv, ignore_value, ignore_lease } = request;
    Put { key, value, lease, prev_kv, ignore_value, ignore_lease }
}

pub(crate) fn delete(request: pb::DeleteRangeRequest) -> Delete {
    Delete { keys: KeyRange::new(request.key, request.range_end), prev_kv: request.prev_kv }
}

/// The recursion is bounded by the decoder's own limit on nesting.
pub(crate) fn txn(request: pb::TxnRequest) -> Result<Txn, Status> {
    Ok(Txn {
        compares: request.compare.into_iter().map(compare).collect::<Result<_, _>>()?,
        success: request.success.into_iter().map(op).collect::<Result<_, _>>()?,
        failure: request.failure.into_iter().map(op).collect::<Result<_, _>>()?,
    })
}

fn op(op: pb::RequestOp) -> Result<Op, Status> {
    match op.request {
        Some(Request::RequestRange(request)) => range(request).map(Op::Range),
        Some(Request::RequestPut(request)) => Ok(Op::Put(put(request))),
        Some(Request::RequestDeleteRange(request)) => Ok(Op::Delete(delete(request))),
        Some(Request::RequestTxn(request)) => txn(request).map(Op::Txn),
        // What etcd answers to an empty operation.
        None => Err(status::from_store(Error::KeyNotFound)),
    }
}

fn compare(compare: pb::Compare) -> Result<Compare, Status> {
    let unknown = |_| Status::invalid_argument("the transaction has a comparison of an unknown kind");
    let relation = match compare.result.try_into().map_err(unknown)? {
        CompareResult::Equal => Relation::Equal,
        CompareResult::NotEqual => Relation::NotEqual,
        CompareResult::Greater => Relation::Greater,
        CompareResult::Less => Relation::Less,
    };
    // An operand that is absent, or meant for another target, counts as zero.
    let operand = match (compare.target.try_into().map_err(unknown)?, compare.target_union) {
        (CompareTarget::Version, Some(TargetUnion::Version(version))) => Operand::Version(version),
        (CompareTarget::Version, _) => Operand::Version(0),
        (CompareTarget::Create, Some(TargetUnion::CreateRevision(revision))) => Operand::CreateRevision(revision),
        (CompareTarget::Create, _) => Operand::CreateRevision(0),
        (CompareTarget::Mod, Some(TargetUnion::ModRevision(revision))) => Operand::ModRevision(revision),
        (CompareTarget::Mod, _) => Operand::ModRevision(0),
        (CompareTarget::Lease, Some(TargetUnion::Lease(lease))) => Operand::Lease(lease),
        (CompareTarget::Lease, _) => Operand::Lease(0),
        (CompareTarget::Value, Some(TargetUnion::Value(value))) => Operand::Value(value),
        (CompareTarget::Value, _) => Operand::Value(Bytes::new()),
    };
    Ok(Compare { keys: KeyRange::new(compare.key, compare.range_end), relation, operand })
}

pub(crate) fn watch(request: pb::WatchCreateRequest) -> Watch {
    Watch {
        id: request.watch_id,
        start: request.start_revision,
        prev_kv: request.prev_kv,
        skip_puts: request.filters().any(|filter| filter == FilterType::Noput),
        skip_deletes: request.filters().any(|filter| filter == FilterType::Nodelete),
        progress_notify: request.progress_notify,
        fragment: request.fragment,
        keys: KeyRange::new(request.key, request.range_end),
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    /// A typed client cannot send these.
    #[test]
    fn malformed_requests_are_refused_in_the_words_of_etcd() {
        let empty_op = pb::TxnRequest { failure: vec![pb::RequestOp::default()], ..Default::default() };
        for (error, message) in [
            (range(pb::RangeRequest { sort_order: 9, ..Default::default() }).err(), "etcdserver: invalid sort option"),
            (range(pb::RangeRequest { sort_target: 9, ..Default::default() }).err(), "etcdserver: invalid sort option"),
            (txn(empty_op).err(), "etcdserver: key not found"),
        ] {
            let error = error.unwrap();
            assert_eq!((error.code(), error.message()), (Code::InvalidArgument, message));
        }
    }
}
