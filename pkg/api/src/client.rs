//! Clients that follow the renewals of their certificate, and health probes.

use std::sync::Arc;
use std::time::Duration;

use coracle_pki::{Credential, Login, render_kubeconfig};
use coracle_workflow::{Cause, Report};
use http::Uri;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Error;

const RECHECK: Duration = Duration::from_secs(1);

/// The API server checks a certificate at each request, so a new one needs new connections. Running watches keep theirs.
struct Renewing {
    login: Login,
    origin: Option<Uri>,
    current: Mutex<(Client, Credential, Instant)>,
}

async fn build(login: &Login, credential: &Credential, origin: Option<&Uri>) -> Result<Client, Error> {
    build_from(&render_kubeconfig(login.server, &login.server_ca, credential), origin).await
}

/// A client for the text of a kubeconfig, whose credentials are not renewed.
pub async fn connect_with(kubeconfig: &str) -> Result<Client, Error> {
    build_from(kubeconfig, None).await
}

async fn build_from(kubeconfig: &str, origin: Option<&Uri>) -> Result<Client, Error> {
    let kubeconfig = Kubeconfig::from_yaml(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.cluster_url = origin.cloned().unwrap_or(config.cluster_url);
    // The server is on this machine, whatever HTTPS_PROXY says.
    config.proxy_url = None;
    // Callers have their own back-off.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| Error::Client(error.into()))
}

impl Renewing {
    async fn client(&self) -> Client {
        let (client, credential, checked) = &mut *self.current.lock().await;
        if checked.elapsed() >= RECHECK {
            *checked = Instant::now();
            if let Some(found) = self.login.holder.load().ok().filter(|found| found != credential)
                && let Ok(renewed) = build(&self.login, &found, self.origin.as_ref()).await
            {
                (*client, *credential) = (renewed, found);
            }
        }
        client.clone()
    }
}

async fn connect_to(login: &Login, origin: Option<Uri>) -> Result<Client, Error> {
    let credential = login.holder.load()?;
    let current = (build(login, &credential, origin.as_ref()).await?, credential, Instant::now()).into();
    let renewing = Arc::new(Renewing { login: login.clone(), origin, current });
    let send = move |request| {
        let renewing = renewing.clone();
        async move { renewing.client().await.send(request).await }
    };
    Ok(Client::new(tower::service_fn(send), "default"))
}

/// It connects at its first request.
pub async fn connect(login: &Login) -> Result<Client, Error> {
    connect_to(login, None).await
}

pub async fn get_text(client: &Client, path: &str) -> Result<String, Cause> {
    Ok(client.request_text(http::Request::get(path).body(Vec::new())?).await?)
}

pub async fn post_json<A: serde::de::DeserializeOwned>(client: &Client, path: &str, body: Vec<u8>) -> Result<A, Cause> {
    let request = http::Request::post(path).header(http::header::CONTENT_TYPE, "application/json").body(body)?;
    // The library's own decoding would log an answer that it cannot read, and answers may hold secrets.
    Ok(serde_json::from_str(&client.request_text(request).await?)?)
}

/// A component's health endpoint.
pub struct Probe(Option<(Client, String)>);

impl Probe {
    /// Asks `url`, with the CA and the identity of `login`. A component with no such endpoint counts as healthy.
    pub async fn new(login: &Login, url: Option<String>) -> Result<Self, Error> {
        let Some(url) = url else { return Ok(Self(None)) };
        let url: Uri = url.parse().map_err(|error: http::uri::InvalidUri| Error::Client(error.into()))?;
        let mut origin = url.clone().into_parts();
        origin.path_and_query = Some(http::uri::PathAndQuery::from_static("/"));
        let origin = Uri::from_parts(origin).map_err(|error| Error::Client(error.into()))?;
        Ok(Self(Some((connect_to(login, Some(origin)).await?, url.path().to_owned()))))
    }

    /// The error says why it is not healthy.
    pub async fn check(&self) -> Result<(), String> {
        let Some((client, path)) = &self.0 else { return Ok(()) };
        let request = http::Request::get(path).body(Vec::new().into()).map_err(|error| error.to_string())?;
        let status = client.send(request).await.map_err(|error| Report(&error).to_string())?.status();
        if status.is_success() { Ok(()) } else { Err(format!("{path} answers {status}")) }
    }
}
