//! The store's errors as etcd words them. Clients recognise an error by its exact text.

use std::error::Error as _;

use coracle_store::Error;
use tonic::{Code, Status};

pub(crate) const COMPACTED: &str = "etcdserver: mvcc: required revision has been compacted";

pub(crate) fn from_store(error: Error) -> Status {
    let (code, message) = match error {
        Error::EmptyKey => (Code::InvalidArgument, "etcdserver: key is not provided"),
        Error::KeyNotFound => (Code::InvalidArgument, "etcdserver: key not found"),
        Error::ValueProvided => (Code::InvalidArgument, "etcdserver: value is provided"),
        Error::LeaseProvided => (Code::InvalidArgument, "etcdserver: lease is provided"),
        Error::TooManyOps => (Code::InvalidArgument, "etcdserver: too many operations in txn request"),
        Error::DuplicateKey => (Code::InvalidArgument, "etcdserver: duplicate key given in txn request"),
        Error::TooLarge => (Code::InvalidArgument, "etcdserver: request is too large"),
        Error::Compacted => (Code::OutOfRange, COMPACTED),
        Error::FutureRevision => (Code::OutOfRange, "etcdserver: mvcc: required revision is a future revision"),
        Error::LeaseNotFound => (Code::NotFound, "etcdserver: requested lease not found"),
        Error::LeaseExists => (Code::FailedPrecondition, "etcdserver: lease already exists"),
        Error::LeaseTtlTooLarge => (Code::OutOfRange, "etcdserver: too large lease TTL"),
        Error::NoSpace => (Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded"),
        Error::Overloaded => (Code::ResourceExhausted, "etcdserver: too many requests"),
        Error::Timeout | Error::Unreachable => (Code::Unavailable, "etcdserver: request timed out"),
        // The cause of a failed write is reported by `Store::run`.
        Error::Stopped | Error::Write(_) | Error::Rewound { .. } => (Code::Unavailable, "etcdserver: server stopped"),
        Error::MissingRow { .. } => return Status::data_loss(error.to_string()),
        Error::Read(_) => {
            let cause = error.source().map(ToString::to_string).unwrap_or_default();
            return Status::internal(format!("{error}: {cause}"));
        }
    };
    Status::new(code, message)
}

pub(crate) fn invalid_sort_option() -> Status {
    Status::invalid_argument("etcdserver: invalid sort option")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other errors are provoked for real in the integration tests.
    #[test]
    fn trouble_in_the_store_is_worded_so_that_clients_know_whether_to_retry() {
        for (error, code, message) in [
            (Error::NoSpace, Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded"),
            (Error::Overloaded, Code::ResourceExhausted, "etcdserver: too many requests"),
            (Error::Timeout, Code::Unavailable, "etcdserver: request timed out"),
        ] {
            let status = from_store(error);
            assert_eq!((status.code(), status.message()), (code, message));
        }
    }
}
