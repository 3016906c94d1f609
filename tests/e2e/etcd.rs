//! The etcd that servers run themselves.

use anyhow::ensure;
use coracle_tests::cluster::{SERVER_DIR, Writer, joining, web_pod};
use coracle_tests::workload::{apply, wait_until_ready};
use coracle_tests::{Host, Lan, Machine, Server, assert_refused, program, wait_for, wait_until};

use crate::BARE;

#[track_caller]
fn wait_for_voters(server: &Host, expected: &[&str]) {
    wait_for("the members", || {
        let table = server.command("coracle member ls | tail -n +2 | awk '{ print $1, $3, $4 }' | sort").attempt()?;
        ensure!(table.lines().eq(expected.iter().map(|node| format!("{node} voter well"))), "they are:\n{table}");
        Ok(())
    });
}

fn etcdctl(server: &Host, user: &str, arguments: &str) -> anyhow::Result<String> {
    let identity = format!("--cacert server-ca.crt --cert client-{user}.crt --key client-{user}.key");
    server.command(&format!("cd {SERVER_DIR}/tls/etcd; etcdctl {identity} {arguments}")).attempt()
}

#[test]
fn a_cluster_grows_from_sqlite_outlives_each_server_and_recovers_from_losing_two() {
    let lan = Lan::boot();
    let (a, b, c, edge) = (lan.host("a", 2), lan.host("b", 3), lan.host("c", 4), lan.host("edge", 5));
    let mut first = Server::start(&a, "");
    let _agent = Server::launch(&edge, &format!("agent {}", joining(&a, 2, "agent-token", &edge))).ready();
    apply(&a, &[web_pod("near", "a"), web_pod("far", "edge")]);
    ["near", "far"].into_iter().for_each(|app| wait_until_ready(&a, app));
    let census = |api: &Host| {
        let objects = "get pods,services,namespaces,clusterroles,serviceaccounts -A -o jsonpath='{range .items[*]}{.metadata.uid}{\"\\n\"}{end}'";
        (wait_for("a list", || api.kubectl(objects).attempt()), [&a, &edge].map(|host| host.find("httpd")))
    };
    let before = census(&a);
    let is_unchanged = |api: &Host| {
        let now = census(api);
        assert!(before.0.lines().all(|uid| now.0.contains(uid)) && now.1 == before.1, "an object or a pod was lost");
    };

    eprintln!("-- from SQLite to three members, two of which join at once");
    first.stop();
    let first = Server::start(&a, "--cluster-init");
    a.run(&format!(
        "test -s {SERVER_DIR}/db/sqlite-*/coracle.db; coracle history | grep 'moving from SQLite to etcd *done'"
    ));
    let launch = |host| Server::launch(host, &format!("server {}", joining(&a, 2, "token", host)));
    let [second, third] = [launch(&b), launch(&c)].map(Server::ready);
    wait_for_voters(&a, &["a", "b", "c"]);
    is_unchanged(&c);
    wait_until("started", || c.kubectl("logs far").attempt());

    let mut writer = Writer::start(&a, &edge);
    wait_until("3", || edge.command("jq '.servers | length' /var/lib/coracle/agent/servers.json").attempt());
    let mut servers = [first, second, third];
    for (at, host) in [&a, &b, &c].into_iter().enumerate() {
        eprintln!("-- losing server {at}");
        if at == 1 {
            lan.cut_off(3);
            writer.wait_for_more(30);
            lan.reconnect(3);
        } else {
            servers[at].kill();
            writer.wait_for_more(30);
            servers[at] = Server::start(host, "");
        }
        wait_for_voters(host, &["a", "b", "c"]);
        writer.assert_all_are_on(host);
    }

    eprintln!("-- a removal that would cost the quorum, and then a replacement");
    servers[2].kill();
    assert_refused(&a, "coracle member remove b", &["no quorum"]);
    wait_for("the Node to go", || a.kubectl("delete node c --ignore-not-found --timeout 30s").attempt());
    wait_for_voters(&a, &["a", "b"]);
    assert_refused(&c, "coracle server", &["has been removed from the cluster"]);
    let d = lan.host("d", 6);
    let mut fourth = Server::start(&d, &format!("{BARE} {}", joining(&a, 2, "token", &d)));
    wait_for_voters(&a, &["a", "b", "d"]);
    is_unchanged(&d);
    writer.stop();
    writer.assert_all_are_on(&a);

    eprintln!("-- two of three are lost");
    servers[1].kill();
    fourth.kill();
    wait_for("the status to say so", || {
        let status = crate::diagnosis::report(&a, "status");
        ensure!(status["datastore"]["is_healthy"] == false && status["members"][2]["is_well"] == false, "{status:#}");
        Ok(())
    });
    servers[0].kill();
    a.run("coracle server --cluster-reset");
    assert_refused(&a, "coracle server --cluster-reset", &["has just been reset"]);
    let _alone = Server::start(&a, "");
    wait_for_voters(&a, &["a"]);
    is_unchanged(&a);
    writer.assert_all_are_on(&a);
    wait_until("started", || a.kubectl("logs far").attempt());
    assert_refused(&b, "coracle server", &["reset without it"]);

    eprintln!("-- the two that were left out have a quorum of their own");
    lan.cut_off(2);
    let left_out = [&b, &d].map(|host| Server::launch(host, &format!("server {BARE}")));
    let [mut one, _other] = left_out.map(Server::ready);
    lan.reconnect(2);
    one.wait_for_log("reset without it");
}

#[test]
fn the_api_server_cannot_read_the_bootstrap_data_and_etcd_is_looked_after() {
    let lan = Lan::boot();
    let host = lan.host("a", 2);
    host.upload(&program("CORACLE_TEST_ETCDCTL"), "/usr/local/bin/etcdctl");
    let tuning = "--kube-apiserver-arg etcd-compaction-interval=2s --etcd-arg quota-backend-bytes=16000000 --etcd-expose-metrics";
    let mut server = Server::start(&host, &format!("--cluster-init {BARE} {tuning}"));
    assert_eq!(etcdctl(&host, "root", "get --keys-only /coracle/bootstrap").unwrap().trim(), "/coracle/bootstrap");
    for denied in
        ["get /coracle/bootstrap", "get --prefix /bootstrap", "put compact_rev_key 1", "compact 2", "member remove 1"]
    {
        let error = etcdctl(&host, "kube-apiserver", denied).unwrap_err().to_string();
        assert!(error.contains("permission denied"), "{denied}: {error}");
    }
    host.run("curl -sf http://198.51.100.2:2381/metrics | grep -c etcd_server_has_leader");

    let version = host.kubectl("create configmap old -o jsonpath='{.metadata.resourceVersion}'").run();
    host.kubectl("delete configmap old").run();
    wait_for("a compaction", || {
        let marker: i64 = etcdctl(&host, "kube-apiserver", "get --print-value-only compact_rev_key")?.parse()?;
        let old = etcdctl(&host, "kube-apiserver", &format!("get --rev {version} /registry/configmaps/default/old"));
        ensure!(
            marker > version.parse()? && old.is_err_and(|error| error.to_string().contains("compacted")),
            "it is at {marker}"
        );
        Ok(())
    });

    // Live keys fill it, so that no compaction can get ahead of the alarm.
    host.run("head -c 1000000 /dev/urandom >/tmp/blob");
    let refusal = (0..40).find_map(|n| etcdctl(&host, "root", &format!("put filler-{n} </tmp/blob")).err()).unwrap();
    assert!(refusal.to_string().contains("space exceeded"), "{refusal}");
    etcdctl(&host, "root", "del --prefix filler-").unwrap();
    server.wait_for_log("etcd has room again");
    host.kubectl("create configmap new").run();

    server.stop();
    host.run(&format!("rm -r {SERVER_DIR}/tls"));
    assert_refused(&host, &format!("coracle server {BARE} --token wrong"), &["not this cluster's"]);
    let _server = Server::start(&host, BARE);
    host.kubectl("get configmap new").run();
}

#[test]
fn roles_are_split_and_a_join_that_is_cut_short_can_be_run_again() {
    let lan = Lan::boot();
    let (store, api, late) = (lan.host("store", 2), lan.host("api", 3), lan.host("late", 4));
    let mut first = Server::launch(&store, &format!("server --cluster-init --disable-apiserver {BARE}"));
    first.wait_for_log("reaching an API server");
    let _second = Server::start(&api, &format!("--disable-etcd {BARE} {}", joining(&store, 2, "token", &api)));
    let _first = first.ready();
    store.kubectl("create configmap shared").run();
    api.kubectl("get configmap shared").run();
    assert_eq!((store.find("kube-apiserver"), api.find("etcd")), (vec![], vec![]));

    let edge = lan.host("edge", 5);
    Server::launch(&edge, &format!("agent {}", joining(&store, 2, "agent-token", &edge))).ready().stop();

    let arguments = format!("server --disable-apiserver {BARE} {}", joining(&api, 3, "token", &late));
    for step in [
        "issuing etcd's certificates",
        "INFO starting etcd",
        "waiting for etcd to be in sync",
        "setting up etcd's auth",
    ] {
        let mut attempt = Server::launch(&late, &arguments);
        attempt.wait_for_log(step);
        attempt.kill();
    }
    let mut third = Server::launch(&late, &arguments).ready();
    wait_for_voters(&api, &["late", "store"]);
    wait_for("the removal", || api.command("coracle member remove late").attempt());
    third.wait_for_log("has been removed from the cluster");
    wait_for("a write", || api.kubectl("create configmap after").attempt());
}
