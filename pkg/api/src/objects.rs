//! Objects of any kind. One type for all of them keeps the program small.

use std::collections::BTreeMap;

use kube::api::{ApiResource, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::FIELD_MANAGER;

pub type Object = kube::api::DynamicObject;
/// A namespace, which is empty if the kind has none, and a name.
pub type Key = (String, String);
/// Numbers, each with its protocol.
pub type Ports = std::collections::BTreeSet<(u16, String)>;

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const CONFIG_MAP: Self = Self::new("v1", "ConfigMap", "configmaps");
    pub const ENDPOINT_SLICE: Self = Self::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
    pub const NODE: Self = Self::new("v1", "Node", "nodes");
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    pub const SECRET: Self = Self::new("v1", "Secret", "secrets");
    pub const SERVICE: Self = Self::new("v1", "Service", "services");

    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    pub(crate) fn resource(self) -> ApiResource {
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", self.api_version));
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, self.name), self.plural)
    }

    /// An empty `namespace` is all of them, or none for a kind that has none.
    pub fn api(self, client: &Client, namespace: &str) -> Api<Object> {
        match namespace {
            "" => Api::all_with(client.clone(), &self.resource()),
            _ => Api::namespaced_with(client.clone(), namespace, &self.resource()),
        }
    }

    /// `fields` with this kind, a namespace and a name.
    pub fn object(self, namespace: &str, name: &str, mut fields: Value) -> Value {
        (fields["apiVersion"], fields["kind"]) = (self.api_version.into(), self.name.into());
        fields["metadata"]["name"] = name.into();
        if !namespace.is_empty() {
            fields["metadata"]["namespace"] = namespace.into();
        }
        fields
    }

    /// Takes over the fields that are given, and gives up those that no longer are.
    pub async fn apply(self, client: &Client, namespace: &str, name: &str, fields: Value) -> Result<(), crate::Error> {
        crate::apply(&self.api(client, namespace), &self.object(namespace, name, fields)).await
    }

    /// Leaves an object that exists as it is.
    pub async fn create(self, client: &Client, namespace: &str, name: &str, fields: Value) -> kube::Result<()> {
        let object = serde_json::from_value(self.object(namespace, name, fields)).map_err(kube::Error::SerdeError)?;
        let ours = kube::api::PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), dry_run: false };
        match self.api(client, namespace).create(&ours, &object).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Deletes an object, unless anybody but Coracle has written to it, as a replacement of the same name would have.
    pub async fn withdraw(self, client: &Client, namespace: &str, name: &str) -> kube::Result<()> {
        let api = self.api(client, namespace);
        match api.get_opt(name).await?.filter(is_ours_alone) {
            Some(object) => crate::delete_unchanged(&api, name, &object.resource_version().unwrap_or_default()).await,
            None => Ok(()),
        }
    }

    /// Creates a class, as the default unless another has the annotation `mark`. One that exists stays as it is.
    pub async fn create_class(self, client: &Client, name: &str, mark: &str, mut fields: Value) -> kube::Result<()> {
        let classes = self.list(client).await?;
        if !classes.iter().any(|class| annotation(class, mark) == "true") {
            fields["metadata"]["annotations"][mark] = "true".into();
        }
        self.create(client, "", name, fields).await
    }

    /// Adds or removes a finalizer. It fails if the object changes meanwhile, but not if it is gone.
    pub async fn set_finalizer(self, client: &Client, key: &Key, finalizer: &str, is_wanted: bool) -> kube::Result<()> {
        let api = self.api(client, &key.0);
        let is_wrong = |object: &Object| object.finalizers().iter().any(|held| held == finalizer) != is_wanted;
        let Some(object) = api.get_opt(&key.1).await?.filter(is_wrong) else { return Ok(()) };
        let others = object.finalizers().iter().map(String::as_str).filter(|held| *held != finalizer);
        let finalizers = Vec::from_iter(others.chain(is_wanted.then_some(finalizer)));
        let patch = json!({ "metadata": { "resourceVersion": object.resource_version(), "finalizers": finalizers } });
        crate::merge(&api, &key.1, &patch).await.map(drop)
    }

    /// Removes a finalizer from every object, for a controller that no longer runs.
    pub async fn release_all(self, client: &Client, finalizer: &str) -> kube::Result<()> {
        for object in self.list(client).await?.iter().filter(|it| it.finalizers().iter().any(|held| held == finalizer))
        {
            self.set_finalizer(client, &key(object), finalizer, false).await?;
        }
        Ok(())
    }

    /// There are none of a kind that is not defined.
    pub async fn list(self, client: &Client) -> kube::Result<Vec<Object>> {
        match self.api(client, "").list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            outcome => Ok(outcome?.items),
        }
    }

    /// Publishes the addresses of a Service or an Ingress, with the ports that it holds. It is no error if that is gone.
    pub async fn publish_addresses(
        self,
        client: &Client,
        key: &Key,
        addresses: &[std::net::IpAddr],
        ports: &Ports,
    ) -> kube::Result<()> {
        let ports: Value = ports.iter().map(|(port, protocol)| json!({ "port": port, "protocol": protocol })).collect();
        let addresses: Value = addresses.iter().map(|ip| json!({ "ip": ip, "ports": ports })).collect();
        let status =
            if addresses == json!([]) { json!({}) } else { json!({ "loadBalancer": { "ingress": addresses } }) };
        let patch = Patch::Apply(self.object(&key.0, &key.1, json!({ "status": status })));
        match self.api(client, &key.0).patch_status(&key.1, &PatchParams::apply(FIELD_MANAGER).force(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Takes back what [`Self::publish_addresses`] has published, on the objects that `fields` select.
    pub async fn withdraw_addresses(self, client: &Client, fields: &str) -> kube::Result<()> {
        for object in self.api(client, "").list(&ListParams::default().fields(fields)).await? {
            if !published_addresses(&object).is_empty() {
                self.publish_addresses(client, &key(&object), &[], &Ports::new()).await?;
            }
        }
        Ok(())
    }
}

pub fn is_ours_alone(object: &Object) -> bool {
    let mut writers = object.managed_fields().iter().filter(|entry| entry.subresource.is_none());
    !object.managed_fields().is_empty() && writers.all(|entry| entry.manager.as_deref() == Some(FIELD_MANAGER))
}

/// The addresses in the status of a Service or an Ingress, if Coracle put them there.
pub fn published_addresses(object: &Object) -> Vec<std::net::IpAddr> {
    let is_ours = object.managed_fields().iter().any(|entry| {
        (entry.manager.as_deref(), entry.subresource.as_deref()) == (Some(FIELD_MANAGER), Some("status"))
            && entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:status"]["f:loadBalancer"].is_object())
    });
    let listed = items(&object.data["status"]["loadBalancer"]["ingress"]).filter(|_| is_ours);
    listed.filter_map(|entry| text(&entry["ip"]).parse().ok()).collect()
}

/// Those of a list in a Service's spec or status.
pub fn ports(list: &Value) -> Ports {
    items(list).map(|port| (typed(&port["port"]), text(&port["protocol"]).to_owned())).collect()
}

/// Those that a Service was found to be free to take, and still asks for.
pub fn held_ports(service: &Object) -> Ports {
    &ports(&service.data["status"]["loadBalancer"]["ingress"][0]["ports"]) & &ports(&service.data["spec"]["ports"])
}

pub fn key(object: &Object) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

/// Empty if there is none.
pub fn annotation<'a>(object: &'a Object, name: &str) -> &'a str {
    object.annotations().get(name).map_or("", String::as_str)
}

/// In Unix seconds.
pub fn created(object: &Object) -> i64 {
    object.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second())
}

/// Empty if it is no string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// None if it is no array.
pub fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// For what the API server has validated. It is the default if it is missing.
pub fn typed<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

pub fn secret_data(secret: &Object) -> BTreeMap<String, Vec<u8>> {
    let data: BTreeMap<String, k8s_openapi::ByteString> = typed(&secret.data["data"]);
    data.into_iter().map(|(key, bytes)| (key, bytes.0)).collect()
}
