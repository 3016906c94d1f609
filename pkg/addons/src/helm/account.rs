//! The ServiceAccount under which Helm works on a chart.

use std::time::Duration;

use coracle_api::{Client, Key, Kind};
use coracle_workflow::Cause;
use serde_json::{Value, json};

const ACCOUNT: Kind = Kind::new("v1", "ServiceAccount", "serviceaccounts");
const BINDING: Kind = Kind::new("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");
const CLUSTER_BINDING: Kind = Kind::new("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings");

pub struct Account {
    namespace: String,
    name: String,
}

impl Account {
    pub fn of((namespace, chart): &Key) -> Self {
        Self { namespace: namespace.clone(), name: format!("helm-{chart}") }
    }

    /// The binding's kind, namespace and name, and its role. Whoever can write to `kube-system` has the cluster already.
    fn binding(&self) -> (Kind, &str, String, &'static str) {
        match self.namespace.as_str() {
            "kube-system" => (CLUSTER_BINDING, "", format!("coracle:{}", self.name), "cluster-admin"),
            namespace => (BINDING, namespace, format!("coracle:{}", self.name), "admin"),
        }
    }

    /// Gives a token.
    pub async fn ensure(&self, client: &Client, lifetime: Duration) -> Result<String, Cause> {
        let (Self { namespace, name }, (kind, scope, binding, role)) = (self, self.binding());
        ACCOUNT.create(client, namespace, name, json!({ "automountServiceAccountToken": false })).await?;
        let fields = json!({
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role },
            "subjects": [{ "kind": ACCOUNT.name, "namespace": namespace, "name": name }],
        });
        kind.apply(client, scope, &binding, fields).await?;
        let (path, request) = (
            format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"),
            json!({ "spec": { "expirationSeconds": lifetime.as_secs() } }),
        );
        let granted: Value = coracle_api::post_json(client, &path, request.to_string().into()).await?;
        Ok(granted["status"]["token"].as_str().ok_or("the API server gave no token")?.to_owned())
    }

    pub async fn remove(&self, client: &Client) -> kube::Result<()> {
        let (kind, scope, binding, _) = self.binding();
        kind.withdraw(client, scope, &binding).await?;
        ACCOUNT.withdraw(client, &self.namespace, &self.name).await
    }
}
