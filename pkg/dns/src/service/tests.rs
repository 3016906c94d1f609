use serde_json::{Value, from_value, json, to_value};

use super::*;
use crate::testing::api;

fn ips(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn node(name: &str) -> Node {
    from_value(json!({"metadata": {"name": name, "uid": "42"}})).unwrap()
}

fn ours() -> Service {
    render_service(&ips("10.43.0.10")).unwrap()
}

fn taken_over() -> Service {
    let mut service = ours();
    service.spec.as_mut().unwrap().selector = Some([("k8s-app".into(), "kube-dns".into())].into());
    service
}

/// The requests that `action` makes when every read returns `service`, or a list of one slice.
async fn requests(service: Service, action: impl AsyncFnOnce(&Client) -> Result<(), Error>) -> Vec<String> {
    let (client, mut calls) = api::start();
    let slice = render_slices(&node("pi"), &ips("192.0.2.7")).unwrap()[0].clone();
    let mut seen = Vec::new();
    let server = async {
        while let Some(call) = calls.recv().await {
            let (method, path) = call.line.split('?').next().unwrap().split_once(' ').unwrap();
            let subject = path.rsplit('/').next().unwrap().to_owned();
            seen.push(format!("{method} {subject}"));
            match &*subject {
                "kube-dns" => call.respond(200).send(&service),
                "endpointslices" => call.list(&[&slice], ""),
                "kube-dns-ipv4-pi" => call.respond(200).send(&slice),
                _ => call.respond(404).send(&json!({"status": "Failure", "reason": "NotFound", "code": 404})),
            }
        }
    };
    tokio::select! {
        () = server => unreachable!("the client outlives the action"),
        outcome = action(&client) => seen.extend(outcome.err().map(|error| format!("{error:?}"))),
    }
    seen
}

#[test]
fn the_service_sends_port_53_to_the_local_node() {
    let service = to_value(render_service(&ips("fd43::a 10.43.0.10")).unwrap()).unwrap();
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": 53, "targetPort": 10053});
    let expected = json!({
        "type": "ClusterIP", "clusterIP": "fd43::a", "clusterIPs": ["fd43::a", "10.43.0.10"],
        "ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": "RequireDualStack", "internalTrafficPolicy": "Local",
        "ports": [port("dns", "UDP"), port("dns-tcp", "TCP")],
    });
    assert_eq!(service["spec"], expected);
    assert_eq!(service["metadata"]["labels"]["k8s-app"], "kube-dns");
    for bad in ["", "10.43.0.10 10.43.0.11", "10.43.0.10 fd43::a fd43::b"] {
        assert!(matches!(render_service(&ips(bad)), Err(Error::ServiceIps { .. })), "{bad}");
    }
}

#[test]
fn a_slice_holds_one_family_and_goes_with_its_node() {
    let [v4, v6]: [Value; 2] =
        render_slices(&node("pi"), &ips("2001:db8::7 192.0.2.7")).unwrap().map(|slice| to_value(slice).unwrap());
    let conditions = json!({"ready": true, "serving": true, "terminating": false});
    assert_eq!(v4["endpoints"], json!([{"addresses": ["192.0.2.7"], "nodeName": "pi", "conditions": conditions}]));
    assert_eq!(v4["ports"][1], json!({"name": "dns-tcp", "protocol": "TCP", "port": 10053}));
    assert_eq!(v6["endpoints"][0]["addresses"], json!(["2001:db8::7"]));
    let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "pi", "uid": "42"}]);
    assert_eq!(v6["metadata"]["ownerReferences"], owner);
    assert!(matches!(render_slices(&Node::default(), &[]), Err(Error::UnregisteredNode)));
}

#[test]
fn the_longest_node_names_get_valid_and_distinct_slices() {
    let [a, b] = ["a", "b"].map(|last| slice_name(&("n".repeat(252) + last), "IPv4"));
    assert!(a != b && a.len() <= MAX_OBJECT_NAME);
}

#[tokio::test]
async fn the_service_is_recreated_only_when_an_address_changes() {
    let ensure = |existing, wanted| requests(existing, async move |client| ensure_service(client, &ips(wanted)).await);
    assert_eq!(ensure(ours(), "10.43.0.10").await, ["GET kube-dns", "PATCH kube-dns"]);
    assert_eq!(ensure(ours(), "10.43.0.10 fd43::a").await, ["GET kube-dns", "PATCH kube-dns"]);
    assert_eq!(ensure(ours(), "10.43.0.53").await, ["GET kube-dns", "DELETE kube-dns", "PATCH kube-dns"]);
    assert_eq!(ensure(taken_over(), "10.43.0.53").await, ["GET kube-dns", "ForeignService"]);
}

#[tokio::test]
async fn a_family_without_an_address_loses_its_slice() {
    let seen = requests(ours(), async |client| ensure_node_endpoints(client, &node("pi"), &ips("192.0.2.7")).await);
    assert_eq!(seen.await, ["PATCH kube-dns-ipv4-pi", "DELETE kube-dns-ipv6-pi"]);
}

#[tokio::test]
async fn only_our_service_is_removed() {
    let remove = |existing| requests(existing, async |client| remove_service(client).await);
    let (read, list, slice) = ("GET kube-dns", "GET endpointslices", "DELETE kube-dns-ipv4-pi");
    assert_eq!(remove(ours()).await, [read, "DELETE kube-dns", list, slice]);
    assert_eq!(remove(taken_over()).await, [read, list, slice]);
    assert_eq!(remove(Service { metadata: metadata(NAME.into(), &[]), ..ours() }).await, [read, list, slice]);
}
