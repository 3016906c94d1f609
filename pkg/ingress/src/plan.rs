//! Reduces Ingresses, Services and endpoints to routes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use coracle_api::{Key, Notice, Object, ResourceExt, Subject, Table, annotation, items, text, typed};
use serde_json::Value;

use crate::annotations::{self, Annotations};
use crate::table::{Backend, PathMatch, Protocol, Route, Site};

#[derive(Clone, PartialEq)]
pub struct Ingress {
    pub subject: Subject,
    pub created: i64,
    /// Empty if it names none.
    pub class: String,
    pub published: Vec<IpAddr>,
    annotations: Annotations,
    spec: Value,
}

#[derive(Clone, PartialEq)]
pub struct Service {
    /// Each port's name and number, and what it speaks.
    ports: Vec<(String, u16, Protocol)>,
    /// An annotation with which another controller would keep callers from it.
    restriction: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct Slice {
    pub service: String,
    ports: Vec<(String, u16)>,
    ready: Vec<IpAddr>,
    /// Those that are on their way out, and still answer.
    leaving: Vec<IpAddr>,
}

impl Service {
    pub fn of(service: &Object) -> Option<Self> {
        let scheme = annotation(service, "traefik.ingress.kubernetes.io/service.serversscheme");
        let port = |port: &Value| {
            let (name, number) = (text(&port["name"]), typed(&port["port"]));
            // Traefik's guess, on which charts for k3s rely.
            let guess = Protocol { is_http2: false, is_tls: number == 443 || name.starts_with("https") };
            let said = [scheme, text(&port["appProtocol"])].into_iter().find_map(annotations::protocol);
            (name.to_owned(), number, said.unwrap_or(guess))
        };
        // An ExternalName would let any tenant lead the proxy to the node's own loopback.
        let spec = Some(&service.data["spec"]).filter(|spec| spec["type"] != "ExternalName")?;
        let restriction = service.annotations().keys().find(|key| annotations::restricts_service(key)).cloned();
        Some(Self {
            restriction,
            ports: items(&spec["ports"]).filter(|port| port["protocol"] == "TCP").map(port).collect(),
        })
    }
}

impl Slice {
    pub fn of(slice: &Object) -> Option<Self> {
        let addresses = |is_chosen: fn(&Value) -> bool| {
            let chosen = items(&slice.data["endpoints"]).filter(|endpoint| is_chosen(&endpoint["conditions"]));
            let addresses = chosen.filter_map(|endpoint| text(&endpoint["addresses"][0]).parse::<IpAddr>().ok());
            addresses.filter(|address| !address.to_canonical().is_loopback() && !address.is_unspecified()).collect()
        };
        Some(Self {
            service: slice.labels().get("kubernetes.io/service-name")?.clone(),
            ports: items(&slice.data["ports"]).map(|port| (text(&port["name"]).into(), typed(&port["port"]))).collect(),
            ready: addresses(|conditions| conditions["ready"] != false),
            leaving: addresses(|conditions| conditions["serving"] == true && conditions["terminating"] == true),
        })
    }
}

/// Finds what is behind a Service's port.
pub struct Backends<'a> {
    services: &'a Table<Service>,
    slices: BTreeMap<(&'a str, &'a str), Vec<&'a Slice>>,
}

impl<'a> Backends<'a> {
    pub fn new(services: &'a Table<Service>, all: &'a Table<Slice>) -> Self {
        let mut slices = BTreeMap::<_, Vec<_>>::new();
        for ((namespace, _), slice) in all {
            slices.entry((namespace.as_str(), slice.service.as_str())).or_default().push(slice);
        }
        Self { services, slices }
    }

    fn find(&self, namespace: &str, reference: &Value) -> Result<Backend, String> {
        let name = reference["service"]["name"].as_str().ok_or("a backend is no Service; name one")?;
        let (port, service) = (&reference["service"]["port"], self.services.get(&(namespace.into(), name.into())));
        let service = service
            .ok_or_else(|| format!("the Service {name} is missing or an ExternalName; create it with endpoints"))?;
        if let Some(key) = &service.restriction {
            return Err(format!("{key} on the Service {name} would restrict access, and is not supported; remove it"));
        }
        let found = service.ports.iter().find(|(name, number, _)| port["name"] == *name || port["number"] == *number);
        let (port, _, protocol) =
            found.ok_or_else(|| format!("the Service {name} has no such TCP port; correct the backend"))?;
        let collect = |addresses: fn(&Slice) -> &Vec<IpAddr>| {
            let mut all = BTreeSet::new();
            for slice in self.slices.get(&(namespace, name)).into_iter().flatten() {
                for (_, number) in slice.ports.iter().filter(|(name, _)| name == port) {
                    all.extend(addresses(slice).iter().map(|&address| SocketAddr::new(address, *number)));
                }
            }
            // A dual-stack pod is listed twice, and may listen on one family alone.
            let has_ipv4 = all.iter().any(SocketAddr::is_ipv4);
            Vec::from_iter(all.into_iter().filter(|endpoint| endpoint.is_ipv4() == has_ipv4))
        };
        let ready = Some(collect(|slice| &slice.ready)).filter(|ready| !ready.is_empty());
        Ok(Backend { endpoints: ready.unwrap_or_else(|| collect(|slice| &slice.leaving)), protocol: *protocol })
    }
}

/// The prefix that covers all of a pattern, if the path is one. Taken literally it would guard nothing.
fn stem(path: &str) -> Option<&str> {
    let (plain, rest) = path.split_at(path.find(['(', '[', '{', '*', '+', '?', '$', '|', '^', '\\'])?);
    let ends_segment = ["(/|$)", "($|/)", "(/.*)", "$"].iter().any(|end| rest.starts_with(end));
    let stem = if ends_segment { plain } else { plain.rsplit_once('/').unwrap_or_default().0 };
    // Outside of brackets, a bar starts another whole path.
    Some(if path.contains("|/") && !path.contains("($|/)") { "" } else { stem })
}

impl Ingress {
    pub fn of(ingress: &Object) -> Option<Self> {
        let spec = &ingress.data["spec"];
        let classes = [annotation(ingress, "kubernetes.io/ingress.class"), text(&spec["ingressClassName"])];
        Some(Self {
            subject: Subject::of(ingress),
            created: coracle_api::created(ingress),
            class: classes.into_iter().find(|class| !class.is_empty()).unwrap_or_default().to_owned(),
            published: coracle_api::published_addresses(ingress),
            annotations: Annotations::read(ingress.annotations()),
            spec: spec.clone(),
        })
    }

    fn hosts(&self) -> Vec<String> {
        let hosts = Vec::from_iter(items(&self.spec["rules"]).map(|rule| text(&rule["host"]).to_owned()));
        if hosts.is_empty() { vec![String::new()] } else { hosts }
    }

    /// The names of its backends.
    pub fn services(&self) -> impl Iterator<Item = &str> {
        let paths = items(&self.spec["rules"]).flat_map(|rule| items(&rule["http"]["paths"]));
        let backends = paths.map(|path| &path["backend"]).chain([&self.spec["defaultBackend"]]);
        backends.filter_map(|backend| backend["service"]["name"].as_str())
    }

    /// Each TLS Secret that it names, with the hosts that it is for.
    pub fn secrets(&self) -> impl Iterator<Item = (&str, Vec<String>)> {
        items(&self.spec["tls"]).filter_map(|tls| {
            let hosts = Some(typed::<Vec<String>>(&tls["hosts"])).filter(|hosts| !hosts.is_empty());
            Some((tls["secretName"].as_str()?, hosts.unwrap_or_else(|| self.hosts())))
        })
    }

    /// A route whose backend is missing stays, so that its requests do not fall to another's.
    pub fn plan(&self, (namespace, name): &Key, backends: &Backends<'_>, notices: &mut Vec<Notice>) -> Site {
        let Annotations { options, protocol, refusals, ignored } = self.annotations.clone();
        notices.extend(refusals.into_iter().map(|refusal| self.subject.warning("Refused", refusal)));
        let ignored = Some(ignored.join(", ")).filter(|keys| !keys.is_empty());
        notices.extend(ignored.map(|keys| self.subject.warning("Ignored", format!("these have no effect: {keys}"))));
        let mut routes = Vec::new();
        let mut add = |host: &str, path, reference: &Value| {
            let found = backends.find(namespace, reference);
            let mut backend =
                found.map_err(|why| notices.push(self.subject.warning("NoBackend", why))).unwrap_or_default();
            backend.protocol = protocol.unwrap_or(backend.protocol);
            routes.push(Route { host: host.to_owned(), path, backend });
        };
        for rule in items(&self.spec["rules"]) {
            for entry in items(&rule["http"]["paths"]) {
                let kind = if entry["pathType"] == "Exact" { PathMatch::Exact } else { PathMatch::Prefix };
                let path = text(&entry["path"]);
                let path = match stem(path).filter(|_| options.clients.is_some()) {
                    Some(stem) => PathMatch::Prefix(stem.to_owned()),
                    None => kind(path.to_owned()),
                };
                add(text(&rule["host"]), path, &entry["backend"]);
            }
        }
        if let Some(fallback) = self.spec.get("defaultBackend") {
            for host in BTreeSet::from_iter(self.hosts().into_iter().chain([String::new()])) {
                add(&host, PathMatch::Default, fallback);
            }
        }
        Site { namespace: namespace.clone(), name: name.clone(), options, routes }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(mut fields: Value) -> Object {
        fields["metadata"] = json!({ "labels": { "kubernetes.io/service-name": "web" } });
        serde_json::from_value(fields).unwrap()
    }

    fn check(kind: &str, port: Value, endpoints: &[(&str, bool)]) -> Result<String, String> {
        let key = || ("ns".to_owned(), "web".to_owned());
        let service =
            object(json!({ "spec": { "type": kind, "ports": [{ "name": "a", "port": 80, "protocol": "TCP" }] } }));
        let endpoint = |(address, ready): &(&str, bool)| json!({ "addresses": [address], "conditions": { "ready": ready, "serving": true, "terminating": !ready } });
        let endpoints = Value::from_iter(endpoints.iter().map(endpoint));
        let slice = object(
            json!({ "ports": [{ "name": "b", "port": 1 }, { "name": "a", "port": 2 }], "endpoints": endpoints }),
        );
        let services = Service::of(&service).into_iter().map(|service| (key(), service)).collect();
        let slices = [(key(), Slice::of(&slice).unwrap())].into();
        let found =
            Backends::new(&services, &slices).find("ns", &json!({ "service": { "name": "web", "port": port } }));
        found.map(|backend| format!("{:?}", backend.endpoints))
    }

    #[test]
    fn a_pod_that_is_leaving_serves_only_while_none_is_ready() {
        let (old, new) = (("10.42.0.1", false), ("10.42.0.2", true));
        assert_eq!(check("ClusterIP", json!({ "number": 80 }), &[old, new]).unwrap(), "[10.42.0.2:2]");
        assert_eq!(check("ClusterIP", json!({ "name": "a" }), &[old]).unwrap(), "[10.42.0.1:2]");
        assert!(check("ClusterIP", json!({ "number": 81 }), &[new]).unwrap_err().contains("no such TCP port"));
    }

    #[test]
    fn a_guarded_pattern_is_widened_to_a_prefix() {
        let stems = ["/admin(/|$)(.*)", "/a/b/*", "/a/adm.*", "/a/(x|y)", "/a/b|/c", "/plain.txt"].map(stem);
        assert_eq!(stems, [Some("/admin"), Some("/a/b"), Some("/a"), Some("/a"), Some(""), None]);
    }

    #[test]
    fn no_route_leads_to_the_nodes_loopback() {
        assert!(check("ExternalName", json!({ "number": 80 }), &[]).is_err());
        assert_eq!(check("ClusterIP", json!({ "number": 80 }), &[("::ffff:127.0.0.1", true)]).unwrap(), "[]");
    }
}
