//! Counts each Ingress's requests, for Prometheus.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::{Routers, accept};
use crate::table::Site;

const CODES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
const SCRAPE_DEADLINE: Duration = Duration::from_secs(5);

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
    known: Mutex<BTreeSet<Labels>>,
}

/// The series of one Ingress.
pub struct Meter {
    requests: [Counter; 5],
    duration: Histogram,
}

impl Meter {
    pub fn record(&self, status: StatusCode, took: Duration) {
        self.requests[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].inc();
        self.duration.observe(took.as_secs_f64());
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let (mut registry, requests) = (Registry::with_prefix("coracle_ingress"), Family::default());
        let durations: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8)));
        registry.register("requests", "Requests, by the class of their status", requests.clone());
        registry.register("response_seconds", "Time until the response's head", durations.clone());
        Self { registry, requests, durations, known: Mutex::default() }
    }
}

impl Metrics {
    /// Drops the series of every other Ingress, and gives those of these.
    pub fn keep_only(&self, sites: &[Site]) -> Vec<Meter> {
        let all = Vec::from_iter(
            sites.iter().map(|site| vec![("namespace", site.namespace.clone()), ("ingress", site.name.clone())]),
        );
        let by_code = |labels: &Labels| CODES.map(|code| [&labels[..], &[("code", code.to_owned())]].concat());
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        for gone in std::mem::replace(&mut *known, all.iter().cloned().collect()).difference(&known) {
            self.durations.remove(gone);
            by_code(gone).iter().for_each(|labels| _ = self.requests.remove(labels));
        }
        let meter = |labels: &Labels| Meter {
            requests: by_code(labels).map(|labels| self.requests.get_or_create_owned(&labels)),
            duration: self.durations.get_or_create_owned(labels),
        };
        all.iter().map(meter).collect()
    }

    /// One caller at a time, and only the node itself and pods.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, routers: Routers) -> Infallible {
        let answer = hyper::service::service_fn(|_| {
            let mut text = String::new();
            let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
            let reply = Response::builder().header(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0");
            std::future::ready(reply.body(Full::<Bytes>::from(text)))
        });
        loop {
            let (stream, peer) = accept(&listener).await;
            if peer.is_loopback() || routers.borrow().pods.iter().any(|range| range.contains(&peer)) {
                let scrape = hyper::server::conn::http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(stream), answer);
                let _ = tokio::time::timeout(SCRAPE_DEADLINE, scrape).await;
            }
        }
    }
}
