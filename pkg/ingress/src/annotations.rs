//! Reads an Ingress's annotations: ours, and those that were written for other controllers.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::table::{Options, Plain, Protocol};

/// An annotation is for an ingress controller if its prefix has one of these.
const CONTROLLERS: [&str; 12] = [
    "ngrok",
    "ingress",
    "nginx",
    "traefik",
    "haproxy",
    "konghq",
    "apisix",
    "contour",
    "zalando",
    "pomerium",
    "higress",
    "bunkerweb",
];
/// A name with one of these may keep some callers out.
#[rustfmt::skip]
const RESTRICTIONS: [&str; 32] = [
    "auth", "allow", "deny", "whitelist", "blacklist", "block", "restrict", "snippet", "middleware", "modsecurity",
    "owasp", "waf", "protect", "security", "satisfy", "jwt", "oidc", "plugin", "polic", "filter", "predicate", "cidr",
    "tls.options", "client-ca", "verify-client", "passthrough", "entrypoints", "entry-points", "canary", "internal",
    "scheme", "config-backend",
];
/// These have one of those words, and only tell browsers or backends something.
const HARMLESS: [&str; 3] = ["cors", "serversscheme", "affinity"];

/// The words above were chosen for these. Of any other controller's names, only those with a word below pass.
const WELL_KNOWN: [&str; 4] =
    ["nginx.ingress.kubernetes.io", "traefik.ingress.kubernetes.io", "ingress.kubernetes.io", "nginx.org"];
const TUNING: [&str; 10] =
    ["timeout", "size", "buffer", "rewrite", "strip", "health", "balanc", "retries", "websocket", "target-type"];

fn has_any(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.contains(word))
}

fn restricts(name: &str) -> bool {
    has_any(name, &RESTRICTIONS) && !has_any(name, &HARMLESS)
}

/// Some controllers read their restrictions from the backend.
pub fn restricts_service(key: &str) -> bool {
    key.split_once('/').is_some_and(|(prefix, name)| has_any(prefix, &CONTROLLERS) && restricts(&name.to_lowercase()))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotations {
    pub options: Options,
    /// `None` leaves it to the Service.
    pub protocol: Option<Protocol>,
    /// Why the Ingress admits nobody.
    pub refusals: Vec<String>,
    pub ignored: Vec<String>,
}

fn ranges(text: &str) -> Result<Vec<IpNet>, &'static str> {
    let range = |word: &str| word.parse().ok().or_else(|| Some(word.parse::<IpAddr>().ok()?.into()));
    let words = text.split([',', ' ', '\n']).filter(|word| !word.is_empty());
    words.map(range).collect::<Option<_>>().ok_or("is no list of addresses; write it as in 192.0.2.0/24, 2001:db8::1")
}

fn switch(text: &str) -> Result<bool, &'static str> {
    text.trim().to_lowercase().parse().map_err(|_| "is no switch; write \"true\" or \"false\"")
}

/// As Services and other controllers name them.
pub fn protocol(name: &str) -> Option<Protocol> {
    let (is_http2, is_tls) = match name.to_lowercase().trim_start_matches("kubernetes.io/") {
        "http" | "ws" => (false, false),
        "https" | "wss" => (false, true),
        "h2c" | "grpc" => (true, false),
        "grpcs" => (true, true),
        _ => return None,
    };
    Some(Protocol { is_http2, is_tls })
}

impl Annotations {
    pub fn read(all: &BTreeMap<String, String>) -> Self {
        let mut read = Self::default();
        for (key, value) in all {
            if let Err(problem) = read.take(key, value) {
                read.refusals.push(format!("every request is refused, because {key} {problem}"));
            }
        }
        if !read.refusals.is_empty() {
            read.options.clients = Some(Vec::new());
        }
        read
    }

    fn take(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        let Some((prefix, name)) = key.split_once('/') else { return Ok(()) };
        let (name, options) = (name.to_lowercase(), &mut self.options);
        let is_foreign = has_any(prefix, &CONTROLLERS);
        let mut at_least = |is_asked: bool, plain: Plain| {
            options.plain = options.plain.max(if is_asked { plain } else { Plain::Served });
        };
        let names_only = |known: &[&str]| value.split(',').all(|point| known.contains(&point.trim()));
        match name.as_str() {
            "ingress.allow-http" => at_least(!switch(value)?, Plain::NeverServed),
            _ if !is_foreign && prefix != "coracle.io" => {}
            "whitelist-source-range" | "allowlist-source-range" => {
                // With two lists, a client must be on both.
                let (new, old) = (ranges(value)?, options.clients.take());
                let narrower = |a: IpNet, b: IpNet| a.contains(&b).then_some(b).or(b.contains(&a).then_some(a));
                let both = |old: Vec<IpNet>| {
                    new.iter().flat_map(|&a| old.iter().filter_map(move |&b| narrower(a, b))).collect()
                };
                options.clients = Some(old.map_or_else(|| new.clone(), both));
            }
            "trusted-proxies" => options.trusted_proxies = ranges(value)?,
            "access-log" | "enable-access-log" => options.is_logged = switch(value)?,
            "https-redirect" | "ssl-redirect" | "force-ssl-redirect" => at_least(switch(value)?, Plain::Redirected),
            "router.tls" => at_least(switch(value)?, Plain::NeverServed),
            "router.entrypoints" if names_only(&["web", "websecure"]) => {
                at_least(names_only(&["websecure"]), Plain::NeverServed)
            }
            "backend-protocol" => {
                self.protocol =
                    Some(protocol(value).ok_or("names an unknown protocol; write HTTP, HTTPS, GRPC or GRPCS")?);
            }
            _ if !is_foreign => return Err("is unknown; correct its name"),
            _ if restricts(&name)
                || !(WELL_KNOWN.contains(&prefix) || has_any(&name, &TUNING) || has_any(&name, &HARMLESS)) =>
            {
                return Err(
                    "would restrict access, and is not supported; remove it, or run the controller that it is for",
                );
            }
            _ => self.ignored.push(key.to_owned()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NGINX: &str = "nginx.ingress.kubernetes.io";
    const TRAEFIK: &str = "traefik.ingress.kubernetes.io";

    fn read(all: &[(&str, &str, &str)]) -> Annotations {
        Annotations::read(
            &all.iter().map(|(prefix, name, value)| (format!("{prefix}/{name}"), (*value).into())).collect(),
        )
    }

    #[test]
    fn a_restriction_that_is_not_understood_admits_nobody() {
        for annotation in [
            (NGINX, "auth-url", "https://a"),
            (NGINX, "denylist-source-range", "192.0.2.1"),
            (NGINX, "server-snippet", "deny all;"),
            (NGINX, "whitelist-source-range", "192.0.2.0/33"),
            (TRAEFIK, "router.middlewares", "auth@file"),
            (TRAEFIK, "router.entrypoints", "web,office"),
            ("haproxy.org", "allow-list", "192.0.2.1"),
            ("konghq.com", "methods", "GET"),
            ("k8s.ngrok.com", "traffic-policy", "a"),
            ("coracle.io", "whitelist-source-rang", "192.0.2.1"),
        ] {
            let read = read(&[annotation, ("zz.ingress.io", "whitelist-source-range", "0.0.0.0/0")]);
            assert!(read.options.clients == Some(vec![]) && read.refusals.len() == 1, "{annotation:?}");
        }
    }

    #[test]
    fn other_annotations_leave_a_route_open() {
        let read = read(&[
            (NGINX, "cors-allow-origin", "*"),
            (NGINX, "proxy-body-size", "0"),
            ("cert-manager.io", "auth", ""),
        ]);
        assert_eq!((read.options, read.ignored.len()), (Options::default(), 2));
    }

    #[test]
    fn the_stricter_of_two_annotations_holds() {
        let read = read(&[
            (NGINX, "whitelist-source-range", "0.0.0.0/0,::/0"),
            ("coracle.io", "allowlist-source-range", "192.0.2.1"),
            (TRAEFIK, "router.entrypoints", "websecure"),
            (TRAEFIK, "ssl-redirect", "false"),
        ]);
        assert_eq!((read.options.clients, read.options.plain), (ranges("192.0.2.1/32").ok(), Plain::NeverServed));
    }
}
