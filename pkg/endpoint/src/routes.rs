//! Sends each request to its service: gRPC, or `/health` and `/metrics`.

use std::convert::Infallible;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use http::{Method, Request, Response};
use hyper::body::Incoming;
use tokio::time::Instant;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;

use crate::generated::etcdserverpb::cluster_server::ClusterServer;
use crate::generated::etcdserverpb::kv_server::KvServer;
use crate::generated::etcdserverpb::lease_server::LeaseServer;
use crate::generated::etcdserverpb::maintenance_server::MaintenanceServer;
use crate::generated::etcdserverpb::watch_server::WatchServer;
use crate::limits::{MAX_MESSAGE_BYTES, reword_oversize};
use crate::monitor::Monitor;
use crate::service::Service;

type Answer = BoxFuture<'static, Result<Response<Body>, Infallible>>;

#[derive(Clone)]
pub(crate) struct Routes {
    /// `None` on a port that serves only the monitor's pages.
    service: Option<Arc<Service>>,
    monitor: Arc<Monitor>,
}

impl Routes {
    pub fn new(service: Option<Service>, monitor: Monitor) -> Self {
        Self { service: service.map(Arc::new), monitor: Arc::new(monitor) }
    }

    fn grpc(&self, request: Request<Incoming>) -> Answer {
        macro_rules! call {
            ($server:ident, $service:expr) => {
                $server::from_arc($service).max_decoding_message_size(MAX_MESSAGE_BYTES).call(request)
            };
        }
        match (request.uri().path().split('/').nth(1), self.service.clone()) {
            (Some("etcdserverpb.KV"), Some(service)) => call!(KvServer, service),
            (Some("etcdserverpb.Watch"), Some(service)) => call!(WatchServer, service),
            (Some("etcdserverpb.Lease"), Some(service)) => call!(LeaseServer, service),
            (Some("etcdserverpb.Cluster"), Some(service)) => call!(ClusterServer, service),
            (Some("etcdserverpb.Maintenance"), Some(service)) => call!(MaintenanceServer, service),
            _ => ready(Ok(Status::unimplemented("").into_http())).boxed(),
        }
    }
}

impl hyper::service::Service<Request<Incoming>> for Routes {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answer;

    fn call(&self, request: Request<Incoming>) -> Answer {
        let (monitor, uri, started) = (Arc::clone(&self.monitor), request.uri().clone(), Instant::now());
        // gRPC is all POST.
        if request.method() == Method::GET {
            return async move { Ok(monitor.page(uri.path()).await) }.boxed();
        }
        let call = self.grpc(request);
        async move { call.await.map(reword_oversize).inspect(|response| monitor.record(uri.path(), response, started)) }
            .boxed()
    }
}
