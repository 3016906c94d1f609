//! The API objects that the server keeps.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;

use coracle_api::{Api, Client, apply, follow};
use k8s_openapi::api::core::v1::Endpoints;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::LeaderElection;
use crate::identities::{API_SERVER_USER, CONTROLLER_USER, DNS_USER};

const RBAC: &str = "rbac.authorization.k8s.io";
const DISCOVERY: &str = "discovery.k8s.io";
const API_SERVICE: &str = "kubernetes";

fn rule(group: &str, resource: &str, verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs })
}

fn role(kind: &str, name: &str, rules: &[Value]) -> Value {
    json!({ "apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": { "name": name }, "rules": rules })
}

fn binding(role_kind: &str, role: &str, user: &str) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": format!("{role_kind}Binding"),
        "metadata": { "name": user },
        "roleRef": { "apiGroup": RBAC, "kind": role_kind, "name": role },
        "subjects": [{ "apiGroup": RBAC, "kind": "User", "name": user }],
    })
}

/// Grants the identities that Kubernetes does not know by itself what they need, and no more.
pub async fn ensure_roles(admin: Client) -> Result<(), coracle_api::Error> {
    let (read, keep) = (&["list", "watch"], &["get", "list", "watch", "create", "patch", "delete"]);
    let (roles, bindings) = (Api::<ClusterRole>::all(admin.clone()), Api::<ClusterRoleBinding>::all(admin.clone()));
    apply(&bindings, &binding("ClusterRole", "system:kubelet-api-admin", API_SERVER_USER)).await?;
    for (user, rules) in [
        (DNS_USER, vec![rule("", "services", read), rule(DISCOVERY, "endpointslices", read)]),
        (
            CONTROLLER_USER,
            vec![
                rule("", "nodes", &["get", "list", "watch", "patch", "delete"]),
                rule("", "pods", &["list"]),
                rule("authentication.k8s.io", "tokenreviews", &["create"]),
                rule("authorization.k8s.io", "subjectaccessreviews", &["create"]),
            ],
        ),
    ] {
        apply(&roles, &role("ClusterRole", user, &rules)).await?;
        apply(&bindings, &binding("ClusterRole", user, user)).await?;
    }
    // For the gate that holds a new pod until its policies apply.
    let (name, mut gate) =
        ("system:coracle-policy", binding("ClusterRole", "system:coracle-policy", "system:kube-proxy"));
    gate["metadata"]["name"] = name.into();
    apply(&roles, &role("ClusterRole", name, &[rule("networking.k8s.io", "networkpolicies", &["list"])])).await?;
    apply(&bindings, &gate).await?;
    let slices = || rule(DISCOVERY, "endpointslices", keep);
    for (namespace, rules) in [
        ("default", vec![rule("", "endpoints", keep), slices(), rule("", "serviceaccounts", &["get"])]),
        (
            "kube-system",
            vec![
                rule("", "services", keep),
                slices(),
                rule("coordination.k8s.io", "leases", keep),
                rule("", "secrets", keep),
            ],
        ),
    ] {
        apply(&Api::<Role>::namespaced(admin.clone(), namespace), &role("Role", CONTROLLER_USER, &rules)).await?;
        let bindings = Api::<RoleBinding>::namespaced(admin.clone(), namespace);
        apply(&bindings, &binding("Role", CONTROLLER_USER, CONTROLLER_USER)).await?;
    }
    Ok(())
}

/// Points the `kubernetes` Service at these listeners. One slice has one port and one family: those of the first.
pub async fn ensure_api_endpoints(client: &Client, listeners: &BTreeSet<SocketAddr>) -> Result<(), coracle_api::Error> {
    let Some(first) = listeners.first() else { return Ok(()) };
    let alike = listeners.iter().filter(|other| (other.port(), other.is_ipv4()) == (first.port(), first.is_ipv4()));
    let ports = json!([{ "name": "https", "port": first.port(), "protocol": "TCP" }]);
    let endpoints = json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        "metadata": { "name": API_SERVICE, "labels": { "endpointslice.kubernetes.io/skip-mirror": "true" } },
        "subsets": [{ "addresses": alike.clone().map(|at| json!({ "ip": at.ip() })).collect::<Value>(), "ports": ports }],
    });
    let slice = json!({
        "apiVersion": format!("{DISCOVERY}/v1"),
        "kind": "EndpointSlice",
        "metadata": { "name": API_SERVICE, "labels": { "kubernetes.io/service-name": API_SERVICE } },
        "addressType": if first.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": alike.map(|at| json!({ "addresses": [at.ip()], "conditions": { "ready": true } })).collect::<Value>(),
        "ports": ports,
    });
    apply(&Api::<Endpoints>::namespaced(client.clone(), "default"), &endpoints).await?;
    apply(&Api::<EndpointSlice>::namespaced(client.clone(), "default"), &slice).await
}

/// Keeps the `kubernetes` Service, and `servers`, pointed at the living servers' listeners. Runs until it is dropped.
pub async fn keep_api_endpoints(
    client: Client,
    listener: SocketAddr,
    election: LeaderElection,
    servers: watch::Sender<Vec<String>>,
) -> Infallible {
    if election == LeaderElection::On {
        return crate::presence::keep_shared_api_endpoints(client, listener, servers).await;
    }
    servers.send_replace(vec![listener.to_string()]);
    // A lone server has nothing to do until somebody changes them.
    let mend = || async { Ok(ensure_api_endpoints(&client, &[listener].into()).await?) };
    let old =
        follow(Api::<Endpoints>::namespaced(client.clone(), "default"), API_SERVICE, |seen| seen.cloned(), |_| mend());
    let new = follow(
        Api::<EndpointSlice>::namespaced(client.clone(), "default"),
        API_SERVICE,
        |seen| seen.cloned(),
        |_| mend(),
    );
    tokio::join!(old, new).0
}
