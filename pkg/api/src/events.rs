//! Events, by which a controller tells the owner of an object what became of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;
use tokio::time::Instant;
use tracing::debug;

use crate::{Kind, Object};

const EVENT: Kind = Kind::new("v1", "Event", "events");
/// The API server keeps an Event for an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);
const MAX_REMEMBERED: usize = 8192;
const MAX_MESSAGE: usize = 1000;

/// The object that an Event is about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subject(Arc<ObjectReference>);

impl Subject {
    pub fn of(object: &Object) -> Self {
        let (api_version, kind) = object.types.clone().map(|types| (types.api_version, types.kind)).unzip();
        let metadata = &object.metadata;
        let (namespace, name, uid) = (metadata.namespace.clone(), metadata.name.clone(), metadata.uid.clone());
        Self(Arc::new(ObjectReference { api_version, kind, namespace, name, uid, ..Default::default() }))
    }

    /// `message` gives the cause and the remedy.
    pub fn warning(&self, reason: &'static str, message: impl Into<String>) -> Notice {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        Notice { subject: self.clone(), is_warning: true, reason, message }
    }

    pub fn news(&self, reason: &'static str, message: impl Into<String>) -> Notice {
        Notice { is_warning: false, ..self.warning(reason, message) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    subject: Subject,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Clones share what has been said.
#[derive(Clone)]
pub struct Events {
    client: Client,
    said: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Events {
    pub fn new(client: Client) -> Self {
        Self { client, said: Arc::default() }
    }

    /// An Event is named after what it says, so servers that say the same make one. A failure is only logged.
    pub async fn tell(&self, notices: impl IntoIterator<Item = Notice, IntoIter: Send>) {
        let said = || self.said.lock().unwrap_or_else(PoisonError::into_inner);
        for Notice { subject: Subject(subject), is_warning, reason, message } in notices {
            let digest = coracle_pki::sha256_hex(format!("{:?} {reason} {message}", subject.uid).as_bytes());
            let name = format!("coracle.{}", &digest[..32]);
            if said().get(&name).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
                continue;
            }
            let now = Time(Timestamp::now());
            let fields = json!({
                "involvedObject": *subject, "reason": reason, "message": message, "source": { "component": "coracle" },
                "type": if is_warning { "Warning" } else { "Normal" }, "count": 1, "firstTimestamp": now, "lastTimestamp": now,
            });
            match EVENT.create(&self.client, subject.namespace.as_deref().unwrap_or("default"), &name, fields).await {
                Ok(()) => {
                    let mut said = said();
                    if said.len() == MAX_REMEMBERED {
                        said.clear();
                    }
                    said.insert(name, Instant::now());
                }
                Err(error) => debug!(%error, reason, "cannot record an Event"),
            }
        }
    }
}
