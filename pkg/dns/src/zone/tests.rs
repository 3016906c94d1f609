use super::*;
use crate::testing::{data, query, sample};

/// Each row is a question, with `~` for `.svc.cluster.local`, and the outcome.
#[track_caller]
fn check(cluster: &Cluster, rows: &[(&str, &str)]) {
    let zone = Zone::new("Cluster.Local.", &["10.43.0.10".parse().unwrap()]).unwrap();
    for (question, expected) in rows {
        let asked = query(&question.replace('~', ".svc.cluster.local")).queries.remove(0);
        let parts = match zone.resolve(cluster, &asked.name, asked.query_type) {
            Resolution::Outside { aliases, name } => vec![data(&aliases), format!("forward {name}")],
            Resolution::Answer(answer) => {
                assert_eq!(answer.authoritative, answer.code != ResponseCode::ServFail, "{question}");
                let verdict = match (answer.code, answer.authorities == [zone.soa.clone()]) {
                    (ResponseCode::NoError, false) => "",
                    (ResponseCode::NoError, true) => "NODATA",
                    (ResponseCode::NXDomain, true) => "NXDOMAIN",
                    (ResponseCode::ServFail, false) => "SERVFAIL",
                    other => panic!("{question}: {other:?}"),
                };
                vec![data(&answer.records), data(&answer.additionals), verdict.into()]
            }
        };
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        assert_eq!(parts.join(" | "), *expected, "{question}");
    }
}

fn reverse(address: &str) -> String {
    format!("{} PTR", Name::from(address.parse::<IpAddr>().unwrap()).to_string().trim_end_matches('.'))
}

#[test]
fn a_service_has_its_cluster_ips_and_ports() {
    let rows = [
        ("web.shop~ A", "10.43.0.5"),
        ("WeB.SHOP.Svc.cluster.LOCAL A", "10.43.0.5"),
        ("web.shop~ AAAA", "fd43::5"),
        ("web.shop~ ANY", "10.43.0.5, fd43::5"),
        ("_http._tcp.web.shop~ SRV", "0 100 80 web.shop~ | 10.43.0.5, fd43::5"),
        ("_http._tcp.web.shop~ A", "10.43.0.5"),
        ("_http._udp.web.shop~ SRV", "NXDOMAIN"),
        ("_ftp._tcp.web.shop~ SRV", "NXDOMAIN"),
        ("plain.shop~ SRV", "0 100 81 plain.shop~ | 10.43.0.6"),
        ("_._tcp.plain.shop~ SRV", "NXDOMAIN"),
        ("10-42-0-8.web.shop~ A", "10.42.0.8"),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn a_headless_service_has_each_ready_endpoint_once() {
    let rows = [
        ("db.shop~ A", "10.42.0.1, 10.42.0.2"),
        ("db.shop~ AAAA", "fd42::, fd42::1"),
        ("db-0.db.shop~ A", "10.42.0.1"),
        ("db-0.db.shop~ AAAA", "fd42::1"),
        ("10-42-0-2.db.shop~ A", "10.42.0.2"),
        ("10-42-0-2.db.shop~ AAAA", "NODATA"),
        ("fd42--0.db.shop~ AAAA", "fd42::"),
        ("db-2.db.shop~ A", "NXDOMAIN"),
        ("10-42-0-8.db.shop~ A", "NXDOMAIN"),
        ("starting.shop~ A", "NXDOMAIN"),
        (
            "_sql._tcp.db.shop~ SRV",
            "0 33 5432 10-42-0-2.db.shop~, 0 33 5432 db-0.db.shop~, 0 33 5432 fd42--0.db.shop~ \
             | 10.42.0.2, 10.42.0.1, fd42::1, fd42::",
        ),
        ("db-0.db.shop~ SRV", "0 50 5432 db-0.db.shop~, 0 50 7946 db-0.db.shop~ | 10.42.0.1, fd42::1"),
        ("portless.shop~ A", "10.42.0.5"),
        ("portless.shop~ SRV", "NODATA"),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn only_a_name_with_nothing_at_or_below_it_is_denied() {
    let rows = [
        ("plain.shop~ AAAA", "NODATA"),
        ("web.shop~ MX", "NODATA"),
        ("web.shop~ CNAME", "NODATA"),
        ("cluster.local A", "NODATA"),
        ("svc.cluster.local A", "NODATA"),
        ("pod.cluster.local A", "NODATA"),
        ("shop.pod.cluster.local A", "NODATA"),
        ("shop~ A", "NODATA"),
        ("_tcp.web.shop~ SRV", "NODATA"),
        ("_udp.db.shop~ SRV", "NODATA"),
        ("_udp.web.shop~ SRV", "NXDOMAIN"),
        ("_tcp.plain.shop~ SRV", "NXDOMAIN"),
        ("sho~ A", "NXDOMAIN"),
        ("we.shop~ A", "NXDOMAIN"),
        ("web.other~ A", "NXDOMAIN"),
        ("orphan.shop~ A", "NXDOMAIN"),
        ("*.shop~ A", "NXDOMAIN"),
        ("a.b.c.web.shop~ A", "NXDOMAIN"),
        ("example.com.cluster.local A", "NXDOMAIN"),
        ("notcluster.local A", "forward notcluster.local."),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn a_label_cannot_pose_as_two_parts_of_a_key() {
    let name = Name::from_labels("shop/web svc cluster local".split(' ').map(str::as_bytes)).unwrap();
    let resolution = Zone::new("cluster.local", &[]).unwrap().resolve(&sample::cluster(), &name, RecordType::A);
    assert!(matches!(resolution, Resolution::Answer(answer) if answer.code == ResponseCode::NXDomain));
}

#[test]
fn an_external_name_is_followed_to_its_end() {
    let rows = [
        ("outside.shop~ CNAME", "example.test."),
        ("outside.shop~ A", "example.test. | forward example.test."),
        ("twice.shop~ A", "outside.shop~, example.test. | forward example.test."),
        ("inside.shop~ AAAA", "web.shop~, fd43::5"),
        ("inside.shop~ TXT", "web.shop~ | NODATA"),
        ("dangling.shop~ A", "gone.shop~ | NXDOMAIN"),
        ("circle.shop~ A", "SERVFAIL"),
        ("below.outside.shop~ A", "NXDOMAIN"),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn an_address_points_to_its_most_stable_name() {
    let rows = [
        (&*reverse("10.43.0.5"), "web.shop~"),
        (&reverse("fd43::5"), "web.shop~"),
        (&reverse("10.42.0.1"), "db-0.db.shop~"),
        (&reverse("fd42::1"), "db-0.db.shop~"),
        (&reverse("10.42.0.2"), "10-42-0-2.db.shop~"),
        (&reverse("10.42.0.8"), "10-42-0-8.web.shop~"),
        (&reverse("10.42.0.3"), "forward 3.0.42.10.in-addr.arpa."),
        (&reverse("10.42.0.6"), "forward 6.0.42.10.in-addr.arpa."),
        (&reverse("192.0.2.7"), "forward 7.2.0.192.in-addr.arpa."),
        ("05.0.43.10.in-addr.arpa PTR", "forward 05.0.43.10.in-addr.arpa."),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn the_zone_describes_itself_and_spells_out_pod_addresses() {
    let rows = [
        ("dns-version.cluster.local TXT", "1.1.0"),
        ("dns-version.cluster.local A", "NODATA"),
        ("cluster.local SOA", "ns.dns.cluster.local. hostmaster.cluster.local. 1 7200 1800 86400 5"),
        ("cluster.local NS", "ns.dns.cluster.local. | 10.43.0.10"),
        ("ns.dns.cluster.local A", "10.43.0.10"),
        ("10-42-7-7.shop.pod.cluster.local A", "10.42.7.7"),
        ("10-42-7-7.shop.pod.cluster.local AAAA", "NODATA"),
        ("fd42--7.shop.pod.cluster.local AAAA", "fd42::7"),
        ("10-42-7-256.shop.pod.cluster.local A", "NXDOMAIN"),
    ];
    check(&sample::cluster(), &rows);
}

#[test]
fn nothing_is_denied_until_both_lists_are_in() {
    let rows = [
        ("gone.shop~ A", "SERVFAIL"),
        ("db.shop~ A", "SERVFAIL"),
        (&reverse("10.42.0.1"), "SERVFAIL"),
        ("example.test A", "forward example.test."),
    ];
    check(&Cluster { slices: None, ..sample::cluster() }, &rows);
    check(&Cluster { services: None, ..sample::cluster() }, &rows);
}

#[test]
fn a_changed_slice_leaves_nothing_behind() {
    let mut cluster = sample::cluster();
    let moved = sample::slice("starting", "portless-a", &["10.42.0.9"]);
    cluster.slices.as_mut().unwrap().insert(&moved);
    let rows = [
        ("portless.shop~ A", "NXDOMAIN"),
        ("starting.shop~ A", "10.42.0.9"),
        (&reverse("10.42.0.9"), "10-42-0-9.starting.shop~"),
        (&reverse("10.42.0.5"), "forward 5.0.42.10.in-addr.arpa."),
    ];
    check(&cluster, &rows);

    cluster.slices.as_mut().unwrap().remove(&moved);
    check(&cluster, &[("starting.shop~ A", "NXDOMAIN"), (&reverse("10.42.0.9"), "forward 9.0.42.10.in-addr.arpa.")]);
}

#[test]
fn a_malformed_domain_is_refused() {
    for domain in ["", ".", "a..b", "cluster local", &"a".repeat(64)] {
        assert!(matches!(Zone::new(domain, &[]), Err(Error::Domain { .. })), "{domain:?}");
    }
}
