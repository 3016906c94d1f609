//! Certificates that renew, new keys and CAs, and Secrets that are encrypted.

use anyhow::ensure;
use coracle_tests::cluster::{SERVER_DIR, joining, service, url, web_pod};
use coracle_tests::workload::{apply, wait_until_ready};
use coracle_tests::{Host, Lan, Machine, Server, assert_refused, release, wait_for, wait_until};

use crate::{BARE, host_with_coracle};

const CLEAR: &str = "in-clear-";

fn create_secrets(host: &Host, numbers: std::ops::Range<u32>) {
    let secret = |n| {
        let metadata = serde_json::json!({"name": format!("s{n}"), "namespace": if n % 2 == 0 { "default" } else { "kube-public" }});
        serde_json::json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"a": format!("{CLEAR}{n}")}})
    };
    apply(host, &Vec::from_iter(numbers.map(secret)));
}

#[track_caller]
fn assert_secrets_read(host: &Host, count: usize) {
    let values = host
        .kubectl("get secrets -A -o go-template='{{range .items}}{{with .data.a}}{{base64decode .}} {{end}}{{end}}'")
        .run();
    assert_eq!(values.matches(CLEAR).count(), count);
}

/// The lines of these files that hold a Secret in clear, and those that hold one under this key.
fn stored(host: &Host, files: &str, key: &str) -> (bool, bool) {
    let has = |text: &str| host.command(&format!("cat {SERVER_DIR}/db/{files} | grep -ac {text}")).attempt().is_ok();
    (has(CLEAR), has(&format!("k8s:enc:secretbox:v1:{key}:")))
}

/// Each request has the credentials of the moment, as a user's would, and is made once.
const CALL: &str = r#"
for ((n = 0; n < 10000; n++)); do
  for kind in certificate key; do sed -n "s/^ *client-$kind-data: //p" /etc/coracle/kubeconfig.yaml | base64 -d; done >admin.pem
  curl -sSf -o /dev/null --cacert /var/lib/coracle/server/tls/server-ca.crt --cert admin.pem -H 'Content-Type: application/json' \
    -d "{\"metadata\":{\"name\":\"c$n\"}}" https://127.0.0.1:6443/api/v1/namespaces/default/configmaps 2>&1 && echo ok
  sleep 0.5
done
"#;

#[test]
fn three_servers_and_an_agent_serve_through_renewals_and_a_change_of_the_secrets_key() {
    let lan = Lan::boot();
    let (a, b, c, edge) = (lan.host("a", 2), lan.host("b", 3), lan.host("c", 4), lan.host("edge", 5));
    let _first = Server::start(&a, "--cluster-init --certificate-lifetime 2m");
    let join = |host| {
        Server::launch(host, &format!("server {BARE} --certificate-lifetime 2m {}", joining(&a, 2, "token", host)))
    };
    let agent = Server::launch(&edge, &format!("agent {}", joining(&a, 2, "agent-token", &edge)));
    let [_second, mut third, mut agent] = [join(&b), join(&c), agent].map(Server::ready);
    apply(&a, &[web_pod("far", "edge")]);
    wait_until_ready(&a, "far");
    a.write("/root/call.sh", CALL);
    let caller = a.start("caller", "bash call.sh");
    let programs = || [&a, &b, &c, &edge].map(|host| host.run("coracle status -o json | jq -c '.components'"));
    let ends = |host: &Host| {
        host.run("coracle certificate check -o json | jq 'map(select(.is_ca | not) | .expires) | min'")
            .parse::<i64>()
            .unwrap()
    };
    let (before, began) = (programs(), a.run("date +%s").parse::<i64>().unwrap());

    eprintln!("-- meanwhile, Secrets");
    create_secrets(&a, 0..20);
    assert_eq!(stored(&c, "etcd/data/member/snap/db", "key-1"), (true, false));
    b.run("coracle secrets-encrypt enable");
    let mut rotation = c.start("rotation", "coracle secrets-encrypt rotate-keys");
    let mut count = 20;
    while rotation.exit_status().is_none() {
        create_secrets([&a, &b, &c][count as usize % 3], count..count + 1);
        count += 1;
        assert_secrets_read([&a, &b, &c][count as usize % 3], count as usize);
    }
    assert!(rotation.log().contains("Stage: done\nActive key: key-4\nKeys: key-4 (secretbox)\n"), "{}", rotation.log());
    for host in [&a, &b, &c] {
        assert_secrets_read(host, count as usize);
        assert_eq!(stored(host, "etcd/data/member/snap/db", "key-4"), (false, true));
    }

    eprintln!("-- until every certificate is one that was issued after the first ones ended");
    for seconds in [100, 170, 240] {
        wait_for("renewals", || {
            ensure!([&a, &b, &c, &edge].into_iter().all(|host| ends(host) > began + seconds), "some are older");
            Ok(())
        });
    }
    apply(&a, &[web_pod("late", "edge"), service("late", 8080)]);
    wait_until("late", || b.kubectl("exec far -- timeout 5 wget -qO- http://late:8080").attempt());
    assert_eq!(programs(), before);
    assert!(caller.log().lines().count() > 100 && caller.log().lines().all(|line| line == "ok"), "{}", caller.log());
    assert_eq!(a.run("cat /var/lib/coracle/logs/kube-apiserver.log | grep -c 'certificate has expired' || true"), "0");
    assert!(!agent.log().contains("cannot renew"), "{}", agent.log());
    edge.run("coracle doctor -o json | jq -e '.[] | select(.check == \"peers\") | .verdict == \"ok\"'");

    eprintln!("-- new keys for an agent without its token, and a server that holds a change up");
    let key = || edge.run("cat /var/lib/coracle/agent/client-kubelet.key");
    let old = key();
    a.run("coracle token rotate --agent");
    edge.run("coracle certificate rotate");
    assert_ne!(key(), old);
    third.kill();
    assert_refused(&a, "coracle secrets-encrypt disable --timeout 5s", &["wait for", "c@", "--forget"]);
    assert!(a.run("coracle secrets-encrypt disable --forget c").contains("Keys: none"));
    let _third = Server::start(&c, BARE);
    assert_secrets_read(&c, count as usize);

    eprintln!("-- leaving");
    agent.stop();
    for host in [&edge, &c] {
        host.run("coracle uninstall; test ! -e /var/lib/coracle; test ! -e /var/lib/kubelet");
    }
    assert_eq!(a.kubectl("get nodes -o name").run(), "node/a");
    assert_eq!(a.run("coracle member ls | tail -n +2 | cut -d' ' -f1 | sort"), "a\nb");
    assert!(!a.run("coracle secrets-encrypt status").contains("c@"));
}

#[test]
fn an_agent_heals_after_its_certificates_have_ended_and_is_refused_if_it_is_newer() {
    let lan = Lan::boot();
    let (api, edge) = (lan.host("api", 2), lan.host("edge", 3));

    let mut server = Server::start(&api, BARE);
    let arguments = format!("agent --disable-kube-proxy {}", joining(&api, 2, "agent-token", &edge));
    Server::launch(&edge, &arguments).ready().stop();
    server.stop();

    // Both are given certificates that have ended, for the keys that they have.
    let backdate = |ca: &str, subject: &str, key: String| {
        let signer =
            format!("-CA {SERVER_DIR}/tls/{ca}.crt -CAkey {SERVER_DIR}/tls/{ca}.key -addext basicConstraints=CA:FALSE");
        api.command(&format!(
            "faketime -800days openssl req -config /dev/null -key /dev/stdin -subj {subject} {signer} -days 365"
        ))
        .input(&key)
        .run()
    };
    let lapsed = backdate(
        "client-ca",
        "/O=system:nodes/CN=system:node:edge",
        edge.run("cat /var/lib/coracle/agent/client-kubelet.key"),
    );
    edge.write("/var/lib/coracle/agent/client-kubelet.crt", &lapsed);
    edge.run("cd /var/lib/coracle/agent; jq --rawfile c client-kubelet.crt '.grant.certificates.kubelet = $c' cluster.json >new; mv new cluster.json");
    for (ca, stem) in [("server-ca", "serving-coracle"), ("client-ca", "client-admin"), ("client-ca", "client-coracle")]
    {
        api.write(
            &format!("{SERVER_DIR}/tls/{stem}.crt"),
            &backdate(ca, "/CN=old", api.run(&format!("cat {SERVER_DIR}/tls/{stem}.key"))),
        );
    }
    let ended = |host: &Host| host.run("coracle certificate check | grep -c ended || true");
    assert_eq!([ended(&api), ended(&edge)], ["3", "1"]);
    let _server = Server::start(&api, BARE);
    let _agent = Server::launch(&edge, &format!("agent --disable-kube-proxy --server {}", url(2))).ready();
    assert_eq!([ended(&api), ended(&edge)], ["0", "0"]);

    release::write_successor(&edge, "/opt/next");
    assert_refused(
        &edge,
        "coracle upgrade --from /opt/next",
        &["newer than the server's", "upgrade the servers first", "runs again"],
    );
}

#[test]
fn on_sqlite_no_secret_stays_in_clear_and_the_authorities_can_be_replaced() {
    let host = host_with_coracle();
    let mut server = Server::start(&host, BARE);
    create_secrets(&host, 0..20);
    assert_eq!(stored(&host, "coracle.db*", "key-1"), (true, false));
    assert_refused(&host, "coracle secrets-encrypt rotate-keys", &["not encrypted"]);
    server.stop();
    let _server = Server::start(&host, &format!("{BARE} --secrets-encryption"));
    host.run("coracle secrets-encrypt enable; coracle secrets-encrypt rotate-keys");
    assert_secrets_read(&host, 20);
    assert_eq!(stored(&host, "coracle.db*", "key-3"), (false, true));

    eprintln!("-- CAs under the same roots");
    host.run(&format!(
        "cp /etc/coracle/kubeconfig.yaml old.yaml; mkdir new; cd new
         for ca in server-ca client-ca; do
           openssl req -newkey rsa:2048 -nodes -keyout $ca.key -subj /CN=next-$ca -addext basicConstraints=CA:TRUE \
             -CA {SERVER_DIR}/tls/$ca.crt -CAkey {SERVER_DIR}/tls/$ca.key -out $ca.crt
           cat {SERVER_DIR}/tls/$ca.crt >>$ca.crt
         done"
    ));
    host.run("coracle certificate rotate-ca --path new; coracle certificate rotate");
    assert!(
        host.run(&format!("openssl x509 -issuer -noout -in {SERVER_DIR}/tls/serving-coracle.crt"))
            .contains("next-server-ca")
    );
    host.kubectl("--kubeconfig old.yaml get namespace default").run();

    eprintln!("-- new roots");
    assert_refused(&host, "coracle certificate rotate-ca", &["new root", "--force"]);
    host.run("coracle certificate rotate-ca --force; coracle certificate rotate");
    host.run("coracle secrets-encrypt rotate-keys");
    assert!(host.kubectl("--kubeconfig old.yaml --insecure-skip-tls-verify get namespace default").attempt().is_err());
    assert_secrets_read(&host, 20);
}
