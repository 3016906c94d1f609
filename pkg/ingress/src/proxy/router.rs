//! Finds the route and the certificate for a request.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ipnet::IpNet;
use rustls::sign::CertifiedKey;

use super::metrics::{Meter, Metrics};
use crate::table::{Backend, Options, PathMatch, Table};

/// What the routes of one Ingress share.
pub struct Site {
    pub name: String,
    pub options: Options,
    pub meter: Meter,
}

pub struct Route {
    pub site: Arc<Site>,
    pub backend: Backend,
    /// Normalised. A prefix has no slash at its end.
    path: Vec<u8>,
    is_exact: bool,
    turn: AtomicUsize,
}

impl Route {
    fn takes(&self, path: &[u8]) -> bool {
        match path.strip_prefix(&self.path[..]) {
            Some([]) => true,
            Some([b'/', ..]) => !self.is_exact,
            _ => false,
        }
    }

    /// Each endpoint in turn, but none of `failed`.
    pub fn pick(&self, failed: &[SocketAddr]) -> Option<SocketAddr> {
        let endpoints = &self.backend.endpoints;
        let (before, after) =
            endpoints.split_at(self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(endpoints.len())?);
        after.iter().chain(before).copied().find(|endpoint| !failed.contains(endpoint))
    }
}

/// A wildcard is kept without its star, so that a lookup allocates nothing.
struct ByHost<T>(HashMap<String, T>);

impl<T> ByHost<T> {
    fn key(host: &str) -> String {
        host.trim_start_matches('*').to_owned()
    }

    /// The entries for this very host, for its wildcard, and for any host.
    fn matching<'a>(&'a self, host: &str) -> impl Iterator<Item = &'a T> {
        [Some(host), host.find('.').map(|dot| &host[dot..]), Some("")].into_iter().filter_map(|key| self.0.get(key?))
    }
}

pub struct Router {
    routes: ByHost<Vec<Arc<Route>>>,
    defaults: ByHost<Arc<Route>>,
    certificates: ByHost<Arc<CertifiedKey>>,
    /// The addresses to call pods from.
    pub sources: Vec<IpAddr>,
    pub pods: Vec<IpNet>,
}

/// The path as a backend may come to read it, so that no spelling passes by the route that guards it.
/// `None` if it climbs, since backends disagree on where that leads.
pub fn normalise(path: &str) -> Option<Cow<'_, [u8]>> {
    let mut path = Cow::from(percent_encoding::percent_decode_str(path));
    if path.contains(&b'\\') || path.contains(&b';') || path.windows(2).any(|pair| pair == b"//") {
        path.to_mut().iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
        // Java's servers drop a segment's parameters.
        let mut is_parameter = false;
        path.to_mut().retain(|&byte| {
            is_parameter = byte == b';' || (is_parameter && byte != b'/');
            !is_parameter
        });
        path.to_mut().dedup_by(|a, b| (*a, *b) == (b'/', b'/'));
    }
    let climbs = |segment: &[u8]| matches!(segment, b"." | b"..");
    (!path.split(|&byte| byte == b'/').any(climbs)).then_some(path)
}

impl Router {
    pub fn new(mut table: Table, node: &str, metrics: &Metrics) -> Self {
        let (mut routes, mut defaults, mut certificates) =
            (HashMap::<_, Vec<_>>::new(), HashMap::new(), HashMap::new());
        let meters = metrics.keep_only(&table.sites);
        // The default for any host goes first to an Ingress that has nothing else.
        let mut sites = Vec::from_iter(table.sites.into_iter().zip(meters));
        sites.sort_by_key(|(site, _)| {
            !site.routes.iter().all(|route| route.path == PathMatch::Default && route.host.is_empty())
        });
        for (planned, meter) in sites {
            let site = Arc::new(Site {
                name: format!("{}/{}", planned.namespace, planned.name),
                options: planned.options,
                meter,
            });
            for planned in planned.routes {
                let (path, is_exact) = match &planned.path {
                    PathMatch::Exact(path) => (path.as_str(), true),
                    PathMatch::Prefix(path) => (path.trim_end_matches('/'), false),
                    PathMatch::Default => ("", false),
                };
                let Some(path) = normalise(path).map(Cow::into_owned) else { continue };
                let route =
                    Arc::new(Route { site: site.clone(), backend: planned.backend, path, is_exact, turn: 0.into() });
                match planned.path {
                    PathMatch::Default => _ = defaults.entry(ByHost::<()>::key(&planned.host)).or_insert(route),
                    _ => routes.entry(ByHost::<()>::key(&planned.host)).or_default().push(route),
                }
            }
        }
        let rank =
            |route: &Arc<Route>| Reverse((route.path.len(), route.is_exact, route.site.options.clients.is_some()));
        routes.values_mut().for_each(|all| all.sort_by_key(rank));
        for certificate in &table.certificates {
            let Some(parsed) = certificate.parse() else { continue };
            for host in &certificate.hosts {
                certificates.entry(ByHost::<()>::key(host)).or_insert_with(|| parsed.clone());
            }
        }
        let sources = table.nodes.remove(node).unwrap_or_default();
        Self {
            routes: ByHost(routes),
            defaults: ByHost(defaults),
            certificates: ByHost(certificates),
            sources,
            pods: table.pods,
        }
    }

    /// `host` is in lower case, and `path` is normalised.
    pub fn route(&self, host: &str, path: &[u8]) -> Option<&Arc<Route>> {
        self.routes
            .matching(host)
            .flatten()
            .find(|route| route.takes(path))
            .or_else(|| self.defaults.matching(host).next())
    }

    pub fn certificate(&self, host: &str) -> Option<&Arc<CertifiedKey>> {
        self.certificates.matching(host).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table;

    /// Each route is `HOST PATH`, with `=` before an exact path and no path for a default. Gives the index of the winner.
    fn check(routes: &[&str], request: &str) -> Option<usize> {
        let site = |(index, route): (usize, &&str)| {
            let (host, path) = route.split_once(' ').unwrap();
            let path = match path.strip_prefix('=') {
                Some(path) => PathMatch::Exact(path.into()),
                None if path.is_empty() => PathMatch::Default,
                None => PathMatch::Prefix(path.into()),
            };
            let routes = vec![table::Route { host: host.into(), path, backend: Backend::default() }];
            table::Site { name: index.to_string(), routes, ..Default::default() }
        };
        let table = Table { sites: routes.iter().enumerate().map(site).collect(), ..Default::default() };
        let (host, path) = request.split_once(' ').unwrap();
        Router::new(table, "", &Metrics::default()).route(host, &normalise(path)?)?.site.name[1..].parse().ok()
    }

    #[test]
    fn paths_match_by_whole_segments_and_the_longest_wins() {
        let routes = ["a /", "a /foo/", "a =/foo", "a /foo/bar", "a /foo"];
        let paths = ["/", "/foobar", "/foo", "/foo/", "/foo/barn", "/foo/bar/baz", "/FOO"];
        assert_eq!(paths.map(|path| check(&routes, &format!("a {path}")).unwrap()), [0, 0, 2, 1, 1, 3, 0]);
    }

    #[test]
    fn a_wildcard_covers_one_label_and_defaults_come_last() {
        let routes = ["a.b.c /x", "*.b.c /", " /any", "d ", " "];
        let requests = ["a.b.c /x", "a.b.c /", "z.b.c /any", "y.z.b.c /", "b.c /any", "d /any", "d /"];
        assert_eq!(requests.map(|request| check(&routes, request).unwrap()), [0, 1, 1, 4, 2, 2, 3]);
        assert_eq!(check(&routes[..3], "b.c /"), None);
    }

    #[test]
    fn no_spelling_passes_by_a_route() {
        let check = |path: &str| check(&["a /", "a /admin"], &format!("a {path}"));
        assert_eq!(
            ["/%61dmin", "//admin", "/admin%2Fx", "/%5Cadmin", "/admin;x/y", "/;x/admin"].map(check),
            [Some(1); 6]
        );
        assert_eq!(
            ["/x/../admin", "/x/%2e%2E/admin", "/./admin", "/x/..;/admin", "/x%2F..%2Fadmin"].map(check),
            [None; 5]
        );
    }
}
