//! `/health` and Prometheus's `/metrics`.

use std::time::Duration;

use coracle_store::Store;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::time::{Instant, timeout};
use tonic::Code;
use tonic::body::Body;

/// A probe should hear of an outage before it gives up itself.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The calls that are timed. A fixed list keeps a client from inventing series.
const METHODS: [&str; 10] =
    ["Txn", "Range", "RangeStream", "Put", "DeleteRange", "Compact", "Watch", "LeaseGrant", "LeaseRevoke", "Status"];

type Labels = [(&'static str, &'static str); 2];

/// A store, and the timings of the calls to it. Clones share them.
#[derive(Clone)]
pub struct Monitor {
    pub(crate) store: Store,
    requests: Family<Labels, Histogram, fn() -> Histogram>,
}

fn page(status: StatusCode, content_type: &'static str, text: String) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::<bytes::Bytes>::from(text)));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

impl Monitor {
    pub fn new(store: Store) -> Self {
        Self { store, requests: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 9))) }
    }

    /// A call that fails before its first message has its status among the headers.
    pub(crate) fn record(&self, path: &str, response: &Response<Body>, started: Instant) {
        let Some(method) = METHODS.into_iter().find(|method| path.rsplit('/').next() == Some(method)) else { return };
        let code = response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
        let outcome = match code {
            Code::Ok => "ok",
            Code::Unavailable | Code::ResourceExhausted | Code::Internal | Code::DataLoss => "failed",
            _ => "refused",
        };
        self.requests
            .get_or_create(&[("method", method), ("outcome", outcome)])
            .observe(started.elapsed().as_secs_f64());
    }

    pub(crate) async fn page(&self, path: &str) -> Response<Body> {
        match path {
            "/health" => self.health().await,
            "/metrics" => page(StatusCode::OK, OPEN_METRICS, self.metrics().await),
            _ => page(StatusCode::NOT_FOUND, "text/plain", "there is /health and /metrics\n".to_owned()),
        }
    }

    /// In etcd's form.
    async fn health(&self) -> Response<Body> {
        let reason = match timeout(STORE_TIMEOUT, self.store.catch_up()).await {
            Ok(Ok(())) if self.store.is_full() => "ALARM NOSPACE",
            Ok(Ok(())) => "",
            _ => "the database does not answer",
        };
        let status = if reason.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        page(status, "application/json", format!(r#"{{"health":"{}","reason":"{reason}"}}"#, reason.is_empty()))
    }

    async fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("coracle_datastore");
        registry.register("request_duration_seconds", "The time until a call's first answer", self.requests.clone());
        let status = timeout(STORE_TIMEOUT, self.store.status()).await.ok().and_then(Result::ok);
        let mut gauge = |name: &str, help: &str, value: i64| registry.register(name, help, ConstGauge::new(value));
        gauge("up", "Whether the database answers", status.is_some().into());
        gauge("full", "Whether the disk is full", self.store.is_full().into());
        gauge("revision", "The newest revision that this server knows", self.store.revision());
        if let Some(status) = status {
            gauge("compact_revision", "The oldest revision that can be read", status.compact_revision);
            gauge("size_bytes", "The size of the database", status.size_bytes);
            gauge("used_bytes", "The size without the space that waits to be reused", status.used_bytes);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}
