//! `metrics.k8s.io`, for `kubectl top` and the HorizontalPodAutoscaler.
//!
//! The APIService leads to an address that no machine has. kube-apiserver dials it through Coracle's own proxy, which
//! answers in place. So each server answers for itself, and no port is open.
//!
//! Invariant: a kubelet is asked only when somebody wants to know. kube-apiserver has authorised each request.

mod api;
mod samples;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use coracle_api::{Client, Kind, Nodes};
use coracle_pki::{Authority, OffsetDateTime, Profile, Role};
use coracle_tunnel::{Dial, Stream};
use coracle_workflow::Cause;
use hyper_util::rt::TokioIo;
use rustls::crypto::aws_lc_rs;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

/// RFC 7600's dummy address.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
const GROUP: &str = "metrics.k8s.io";
const VERSIONS: [&str; 2] = ["v1", "v1beta1"];
const NAMESPACE: &str = "kube-system";
const NAME: &str = "coracle-metrics";
const API_SERVICE: Kind = Kind::new("apiregistration.k8s.io/v1", "APIService", "apiservices");
const ROLE: Kind = Kind::new("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles");
const MAX_CONNECTIONS: usize = 256;
const PIPE_BYTES: usize = 16 << 10;

/// Leaves the APIService of a metrics server that the user has installed.
pub async fn register(client: &Client) -> Result<(), Cause> {
    let labels = json!({ "rbac.authorization.k8s.io/aggregate-to-view": "true" });
    let rule = json!({ "apiGroups": [GROUP], "resources": ["pods", "nodes"], "verbs": ["get", "list"] });
    ROLE.apply(client, "", NAME, json!({ "metadata": { "labels": labels }, "rules": [rule] })).await?;
    let ports = json!([{ "name": "https", "port": 443, "protocol": "TCP" }]);
    Kind::SERVICE.apply(client, NAMESPACE, NAME, json!({ "spec": { "clusterIP": "None", "ports": ports } })).await?;
    let slice = json!({
        "metadata": { "labels": { "kubernetes.io/service-name": NAME } },
        "addressType": "IPv4",
        "endpoints": [{ "addresses": [ADDRESS], "conditions": { "ready": true } }],
        "ports": ports,
    });
    Kind::ENDPOINT_SLICE.apply(client, NAMESPACE, NAME, slice).await?;
    for version in VERSIONS {
        let spec = json!({
            "group": GROUP, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": { "namespace": NAMESPACE, "name": NAME },
            // The connection never leaves the machine, so there is nobody to tell apart.
            "insecureSkipTLSVerify": true,
        });
        API_SERVICE.create(client, "", &format!("{version}.{GROUP}"), json!({ "spec": spec })).await?;
    }
    Ok(())
}

/// For a server on which this part is off.
pub async fn withdraw(client: &Client) -> Result<(), Cause> {
    for version in VERSIONS {
        API_SERVICE.withdraw(client, "", &format!("{version}.{GROUP}")).await?;
    }
    Kind::ENDPOINT_SLICE.withdraw(client, NAMESPACE, NAME).await?;
    Kind::SERVICE.withdraw(client, NAMESPACE, NAME).await?;
    Ok(ROLE.withdraw(client, "", NAME).await?)
}

/// Answers for [`ADDRESS`]. A Service's proxy can lead there too, so a caller needs a certificate from `front_proxy`.
pub fn dial(client: Client, nodes: Nodes, front_proxy: &Authority) -> Result<Dial, Cause> {
    let (provider, mut roots, now) =
        (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty(), OffsetDateTime::now_utc());
    roots.add_parsable_certificates(front_proxy.certificates().iter().cloned());
    let (chain, key) = Authority::throwaway(Role::Server, now)?.issue(&Profile::server(NAME, []), now)?.to_der()?;
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build()?)
        .with_single_cert(chain, key)?;
    let (acceptor, slots) = (TlsAcceptor::from(Arc::new(config)), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let source = Arc::new(samples::Source::new(client, nodes));
    Ok(Arc::new(move |_, _| {
        let (acceptor, source, slots) = (acceptor.clone(), source.clone(), slots.clone());
        Box::pin(async move {
            let slot = slots.try_acquire_owned().map_err(|_| "the metrics API has too many connections")?;
            let (theirs, ours) = tokio::io::duplex(PIPE_BYTES);
            // It ends when the caller drops its end.
            tokio::spawn(async move {
                let (_slot, Ok(stream)) = (slot, acceptor.accept(ours).await) else { return };
                let answer = hyper::service::service_fn(|request: http::Request<_>| {
                    let (source, head) = (source.clone(), request.into_parts().0);
                    async move { Ok::<_, Infallible>(api::answer(&source, &head).await) }
                });
                let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), answer).await;
            });
            Ok(Box::new(theirs) as Stream)
        })
    }))
}
