//! etcd's messages and server stubs. The files beside this one are written by `tests/bindings.rs`.

#[allow(clippy::all, clippy::unwrap_used, dead_code)]
pub mod etcdserverpb {
    include!("etcdserverpb.rs");
}

#[allow(clippy::all, dead_code)]
pub mod mvccpb {
    include!("mvccpb.rs");
}
