//! The API's paths.

use bytes::Bytes;
use coracle_api::{Kind, ListParams, Object, key, text};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use serde_json::{Value, json};

use crate::samples::Source;
use crate::{GROUP, VERSIONS};

const PAGE_SIZE: u32 = 200;

type Outcome = Result<Value, (StatusCode, String)>;

#[derive(Debug, PartialEq)]
struct Query<'a> {
    is_for_pods: bool,
    /// Empty is all of them.
    namespace: &'a str,
    name: Option<&'a str>,
}

/// Only the paths that kube-apiserver authorises in the same way. Its names need no escaping.
fn parse<'a>(rest: &[&'a str]) -> Option<Query<'a>> {
    let is_name = |word: &&str| {
        word.starts_with(char::is_alphanumeric) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    };
    let (is_for_pods, namespace, name) = match *rest {
        _ if !rest.iter().all(is_name) => return None,
        ["nodes"] => (false, "", None),
        ["nodes", name] => (false, "", Some(name)),
        ["pods"] => (true, "", None),
        ["namespaces", namespace, "pods"] => (true, namespace, None),
        ["namespaces", namespace, "pods", name] => (true, namespace, Some(name)),
        _ => return None,
    };
    Some(Query { is_for_pods, namespace, name })
}

/// The metadata of each chosen object, with its key and its node.
async fn choose(
    source: &Source,
    query: &Query<'_>,
    head: &Parts,
) -> Result<Vec<(Value, coracle_api::Key, String)>, (StatusCode, String)> {
    let parameter = |name: &str| {
        url::form_urlencoded::parse(head.uri.query()?.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    };
    if parameter("watch").is_some_and(|watch| !["false", "0"].contains(&&*watch)) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "metrics cannot be watched; list them".to_owned()));
    }
    let field_selector = query.name.map(|name| format!("metadata.name={name}")).or_else(|| parameter("fieldSelector"));
    let mut page = ListParams {
        label_selector: parameter("labelSelector"),
        field_selector,
        limit: Some(PAGE_SIZE),
        ..Default::default()
    };
    let (api, mut chosen) =
        (if query.is_for_pods { Kind::POD } else { Kind::NODE }.api(&source.client, query.namespace), Vec::new());
    loop {
        let listed = api.list(&page).await.map_err(|error| match coracle_api::status_of(&error) {
            Some(400) => (StatusCode::BAD_REQUEST, error.to_string()),
            _ => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        })?;
        chosen.extend(listed.items.iter().map(|object @ Object { metadata, data, .. }| {
            let node = if query.is_for_pods { text(&data["spec"]["nodeName"]).to_owned() } else { key(object).1 };
            let mut shown = json!({ "name": metadata.name, "labels": metadata.labels, "creationTimestamp": metadata.creation_timestamp });
            metadata.namespace.iter().for_each(|namespace| shown["namespace"] = json!(namespace));
            (shown, key(object), node)
        }));
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(chosen);
        }
    }
}

async fn find(source: &Source, head: &Parts) -> Outcome {
    let missing = |message: &str| (StatusCode::NOT_FOUND, message.to_owned());
    let words = Vec::from_iter(head.uri.path().trim_end_matches('/').split('/'));
    let (version, rest) = match words[..] {
        _ if head.method != Method::GET => {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "metrics can only be read".to_owned()));
        }
        ["", "apis", GROUP, version, ref rest @ ..] if VERSIONS.contains(&version) => {
            (format!("{GROUP}/{version}"), rest)
        }
        _ => return Err(missing("there is no such path")),
    };
    if rest.is_empty() {
        let resource = |name, kind| json!({ "name": name, "singularName": "", "namespaced": name == "pods", "kind": kind, "verbs": ["get", "list"] });
        let resources = [resource("nodes", "NodeMetrics"), resource("pods", "PodMetrics")];
        return Ok(
            json!({ "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": resources }),
        );
    }
    let query = parse(rest).ok_or_else(|| missing("there is no such path"))?;
    let (chosen, kind) =
        (choose(source, &query, head).await?, if query.is_for_pods { "PodMetrics" } else { "NodeMetrics" });
    let samples = source.samples(chosen.iter().map(|(.., node)| node.clone()).collect()).await;
    let mut found = chosen.into_iter().filter_map(|(metadata, key, node)| {
        let sample = samples.get(&node)?;
        let mut item: Value =
            serde_json::from_str(if query.is_for_pods { sample.pods.get(&key) } else { sample.node.as_ref() }?).ok()?;
        (item["apiVersion"], item["kind"], item["metadata"]) = (json!(version), json!(kind), metadata);
        Some(item)
    });
    match query.name {
        Some(name) => {
            found.next().ok_or_else(|| missing(&format!("{name} has no metrics; if it is new, wait half a minute")))
        }
        None => Ok(
            json!({ "apiVersion": version, "kind": format!("{kind}List"), "metadata": {}, "items": Value::from_iter(found) }),
        ),
    }
}

pub async fn answer(source: &Source, head: &Parts) -> Response<Full<Bytes>> {
    let (status, body) = match find(source, head).await {
        Ok(found) => (StatusCode::OK, found),
        Err((status, message)) => (status, coracle_api::failure(status, &message)),
    };
    let mut reply = Response::new(body.to_string().into());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_name_more_than_was_authorised() {
        let check = |path: &'static str| parse(&Vec::from_iter(path.split('/')));
        assert_eq!(check("namespaces/a/pods/b"), Some(Query { is_for_pods: true, namespace: "a", name: Some("b") }));
        for path in ["namespaces//pods", "namespaces/../pods", "namespaces/a%2F..%2Fb/pods", "pods/b", "nodes/a,b"] {
            assert_eq!(check(path), None, "{path}");
        }
    }
}
