//! etcd's semantics, as pure functions over the index.
//!
//! Nothing here does I/O. An answer that needs stored values is planned first, naming its rows, and finished once
//! the caller has loaded them.

mod draft;
mod range;
mod txn;
mod validate;

pub(crate) use draft::Draft;
pub(crate) use range::RangePlan;
pub(crate) use txn::{TxnPlan, rows_to_decide};
pub(crate) use validate::{validate_range, validate_txn};
