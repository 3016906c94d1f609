//! etcd's two limits on the size of a request, each with its own error.

use coracle_store::{Error, MAX_REQUEST_BYTES, Txn};
use http::Response;
use prost::Message;
use tonic::body::Body;
use tonic::{Code, Status};

use crate::status::from_store;

/// The limit of the transport. It is the higher one, so that an oversized write still gets the store's error.
pub(crate) const MAX_MESSAGE_BYTES: usize = MAX_REQUEST_BYTES + (512 << 10);
/// etcd measures a write inside its Raft entry, which adds this much, or a byte more for some member IDs.
const ENVELOPE_BYTES: usize = 17;

/// As in etcd, any other fault of the request is reported first, and reads are exempt.
pub(crate) fn check_size<Q: Message + Clone>(
    request: &Q,
    decode: impl FnOnce(Q) -> Result<Txn, Status>,
) -> Result<(), Status> {
    if request.encoded_len() + ENVELOPE_BYTES <= MAX_REQUEST_BYTES {
        return Ok(());
    }
    let txn = decode(request.clone())?;
    txn.validate().map_err(from_store)?;
    if txn.is_read_only() { Ok(()) } else { Err(from_store(Error::TooLarge)) }
}

/// Turns tonic's refusal of a long message into that of Go's gRPC, whose code the API server looks for.
pub(crate) fn reword_oversize(response: Response<Body>) -> Response<Body> {
    let length = |status: Status| -> Option<usize> {
        let (_, rest) = status.message().split_once("message length too large: found ")?;
        rest.split(' ').next()?.parse().ok()
    };
    let refusal = Status::from_header_map(response.headers()).filter(|status| status.code() == Code::OutOfRange);
    match refusal.and_then(length) {
        Some(length) => {
            let message = format!("grpc: received message larger than max ({length} vs. {MAX_MESSAGE_BYTES})");
            Status::resource_exhausted(message).into_http()
        }
        None => response,
    }
}
