use super::*;

#[test]
fn upstreams_are_the_first_three_servers_that_are_not_us() {
    let own = OwnAddresses {
        listen: vec!["192.0.2.7:10053".parse().unwrap()],
        service_ips: vec!["10.43.0.10".parse().unwrap()],
    };
    for (text, expected) in [
        ("search lan\n#nameserver 192.0.2.1\nnameserver\nnameserver router", "[]"),
        ("\u{feff}nameserver\t127.0.0.53 # stub\r\n nameserver ::1;x", "[127.0.0.53:53, [::1]:53]"),
        ("nameserver 10.43.0.10\nnameserver ::ffff:10.43.0.10\nnameserver 192.0.2.7:10053", "[]"),
        ("nameserver 192.0.2.7\nnameserver 192.0.2.7:53", "[192.0.2.7:53]"),
        ("nameserver fe80::1%eth0\nnameserver fe80::1%gone", "[[fe80::1%2]:53]"),
        ("nameserver 0.0.0.0\nnameserver 224.0.0.251", "[127.0.0.1:53]"),
        ("nameserver ::2\nnameserver ::3\nnameserver ::4\nnameserver ::5", "[[::2]:53, [::3]:53, [::4]:53]"),
    ] {
        let upstreams = plan_upstreams(text, &own, |name| (name == "eth0").then_some(2));
        assert_eq!(format!("{upstreams:?}"), expected, "{text:?}");
    }
}

#[test]
fn pods_get_a_reachable_server_while_the_host_keeps_its_stub() {
    let [system, resolved, manager] = CANDIDATES;
    for (servers, for_pods, for_host) in [
        (["192.0.2.1", "192.0.2.2", ""], Some(system), system),
        (["169.254.0.2", "", ""], Some(system), system),
        (["127.0.0.53", "192.0.2.2", "192.0.2.3"], Some(resolved), system),
        (["::1", "fe80::1%2", "192.0.2.3"], Some(manager), system),
        (["127.0.0.53", "", ""], None, system),
        (["", "192.0.2.2", ""], Some(resolved), resolved),
        (["", "", ""], None, system),
    ] {
        let read = |path: &Path| {
            let server = servers[CANDIDATES.iter().position(|candidate| Path::new(candidate) == path)?];
            (!server.is_empty()).then(|| format!("nameserver {server}\n"))
        };
        assert_eq!(pod_resolv_conf(read), for_pods.map(PathBuf::from), "{servers:?}");
        assert_eq!(host_resolv_conf(read), PathBuf::from(for_host), "{servers:?}");
    }
}
