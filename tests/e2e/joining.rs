//! Who may join, and what everybody else is told.

use coracle_tests::cluster::{SERVER_DIR, joining, url};
use coracle_tests::{Host, Https, KeyPair, Lan, Machine, Server, assert_refused, wait_until};
use serde_json::json;

/// Joins as `name`, and goes no further.
fn join(host: &Host, name: &str, token: &str) {
    let mut agent = Server::launch(
        host,
        &format!("agent --server {} --token {token} --node-name {name} -d /var/lib/{name}", url(2)),
    );
    agent.wait_for_log("unpacking the programs");
    agent.stop();
    host.run("coracle killall");
}

#[test]
fn each_refused_join_names_the_address_the_step_and_the_remedy() {
    let lan = Lan::boot();
    let (api, host) = (lan.host("api", 2), lan.host("host", 3));
    let refused = |flags: &str, causes: &[&str]| {
        assert_refused(&host, &format!("coracle {flags}"), &[&[url(2).as_str()], causes].concat());
    };
    let agent = |token: &str| format!("agent --server {} --token {token}", url(2));

    let mut early = Server::launch(&host, &agent("secret"));
    early.wait_for_log(&format!("cannot check the server's CA at {}: Connection refused", url(2)));
    early.wait_for_log("check that a server runs there");
    early.stop();

    let flags = "--disable-agent --cluster-init --disable-scheduler";
    let mut first = Server::start(&api, flags);
    let token = |file: &str| api.run(&format!("cat {SERVER_DIR}/{file}"));
    let (for_agents, for_servers) = (token("agent-token"), token("token"));
    let (prefix, password) = for_agents.split_once("::node:").unwrap();
    assert!(!for_servers.contains(password));

    refused(&agent(&format!("K10{}::node:{password}", "0".repeat(64))), &["check the server's CA", "another cluster"]);
    refused(&agent(&format!("{prefix}::node:wrong")), &["join the cluster", "not valid", "agent-token"]);
    assert_refused(
        &host,
        &format!("faketime +800days coracle {}", agent(&for_agents)),
        &[&url(2), "days ahead of the server's", "set the clock"],
    );

    let [brief, lasting] =
        ["1s", "1h"].map(|ttl| api.run(&format!("coracle token create --ttl {ttl} --description 'for {ttl}'")));
    wait_until("expired", || api.command("coracle token list | grep 'for 1s'").attempt());
    refused(&agent(&brief), &["the token expired at", "coracle token create"]);
    join(&host, "one", &lasting);
    api.run(&format!("coracle token delete {lasting}"));
    refused(&agent(&lasting), &["not valid"]);

    // Another machine is one with another password.
    host.run("mv /etc/coracle/node/password kept");
    refused(
        &format!("{} --node-name one -d /var/lib/another", agent(&for_agents)),
        &["another machine has the node name one", "--node-name"],
    );
    host.run("rm /etc/coracle/node/password");
    join(&host, "one", &for_agents);
    host.run("cmp kept /etc/coracle/node/password");

    let server = |token: &str| format!("server --disable-agent --server {} --token {token}", url(2));
    refused(&server(password), &["not this cluster's server token"]);
    refused(
        &format!("{} --cluster-domain other.local", server(&for_servers)),
        &["cluster-domain is other.local here and cluster.local in the cluster"],
    );
    assert_refused(&host, "coracle server --disable-etcd", &["no datastore"]);
    assert_eq!(api.run("coracle member ls").lines().count(), 2);

    eprintln!("-- a node's certificate opens nothing but its own");
    let certificate = host.run("jq -r .grant.certificates.kubelet /var/lib/one/agent/cluster.json");
    api.write("/tmp/one.crt", &certificate);
    api.write("/tmp/one.key", &host.run("cat /var/lib/one/agent/client-kubelet.key"));
    let node = Https::anonymous(&api, &format!("{SERVER_DIR}/tls/server-ca.crt")).certificate(&KeyPair::at("/tmp/one"));
    let key = api.run("openssl pkey -in /tmp/one.key -pubout");
    let ask = |name: &str| {
        let keys = json!({"kubelet": key, "kube_proxy": key, "dns": key, "serving": key});
        let claim = json!({"name": name, "password": host.run("cat /etc/coracle/node/password")});
        node.post("/v1-coracle/node", &json!({"claim": claim, "addresses": [], "public_keys": keys})).unwrap()
    };
    assert_eq!([ask("one").status, ask("two").status], [200, 403]);
    assert!(!ask("one").body.contains("PRIVATE KEY"));
    let statuses: Vec<u16> = (0..15).map(|_| ask("two").status).collect();
    assert_eq!((statuses.last(), ask("one").status), (Some(&429), 200), "{statuses:?}");

    let tunnel = |password: &str| {
        let headers = format!(
            "-H 'Connection: Upgrade' -H 'Upgrade: coracle-tunnel/1' -H \"Coracle-Node-Password: $(printf {password} | od -An -tx1 | tr -d ' \\n')\""
        );
        api.run(&format!("curl -sk --http1.1 -m 2 -o /dev/null -w '%{{http_code}}' --cert /tmp/one.crt --key /tmp/one.key {headers} {}/v1-coracle/tunnel || true", url(2)))
    };
    assert_eq!([tunnel(&host.run("cat kept")), tunnel("another")], ["101", "403"]);

    eprintln!("-- new tokens");
    api.run("coracle token rotate; coracle token rotate --agent");
    first.stop();
    let first = Server::start(&api, &format!("{flags} --agent-token {password}"));
    assert!(first.log().contains("was rotated out"));
    api.kubectl("-n kube-system delete secret one.node-password.coracle").run();
    assert_eq!(ask("one").status, 403, "a node that was deleted needs a token");
    let other = lan.host("other", 4);
    for old in [&for_agents, &for_servers] {
        assert_refused(&other, &format!("coracle {}", agent(old)), &["not valid"]);
    }
    join(&other, "two", &token("agent-token"));
    let _second =
        Server::start(&other, &format!("--disable-agent --disable-scheduler {}", joining(&api, 2, "token", &other)));
}
