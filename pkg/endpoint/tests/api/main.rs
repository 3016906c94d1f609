//! etcd's API as a client sees it, over the real socket and a real SQLite file.

mod errors;
mod fixture;
mod lease;
mod range;
mod socket;
mod txn;
mod watch;
