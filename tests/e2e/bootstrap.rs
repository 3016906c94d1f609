//! The cluster's keys and the files that hand them out, on a control plane that runs without root.

use coracle_tests::{Https, KeyPair, Machine, Server, assert_refused, story, wait_for};

use crate::{KUBECONFIG, TLS, assert_same_lines, host_with_coracle};

const AUTHORITIES: [&str; 3] = ["server-ca", "client-ca", "request-header-ca"];

/// The name, mode and digest of everything in the data dir.
fn data_dir(user: &dyn Machine) -> String {
    user.run("{ find .coracle -printf '%p %y %m\\n'; find .coracle -type f -exec sha256sum {} +; } | sort")
}

fn authority_digests(user: &dyn Machine) -> String {
    user.run(&format!("sha256sum {TLS}/{{{}}}.{{crt,key}}", AUTHORITIES.join(",")))
}

#[test]
fn the_token_guards_the_keys_and_brings_them_back() {
    let host = host_with_coracle();
    let user = &host.unprivileged();
    let mut server = Server::start(user, "--disable-agent --token right");
    user.kubectl("create serviceaccount robot").run();
    let robot = user.kubectl("create token robot").run();
    server.stop();
    let authorities = authority_digests(user);
    user.run(&format!("cp {KUBECONFIG} old.yaml; cp {TLS}/server-ca.crt old-ca.crt"));

    a_wrong_token_changes_nothing(user);
    user.run(&format!("rm -r {TLS}"));
    a_wrong_token_changes_nothing(user);

    let _server = Server::start(user, "--disable-agent");
    assert_eq!(authority_digests(user), authorities);
    assert_eq!(user.kubectl("--kubeconfig old.yaml get serviceaccount robot -o name").run(), "serviceaccount/robot");
    // The key that signs service account tokens is among the restored secrets.
    assert_eq!(Https::anonymous(user, "old-ca.crt").token(&robot).get("/api").unwrap().status, 200);
}

fn a_wrong_token_changes_nothing(user: &dyn Machine) {
    let before = data_dir(user);
    assert_refused(user, "coracle server --disable-agent --token wrong", &["token"]);
    assert_same_lines(&before, &data_dir(user));
}

#[test]
fn an_administrators_own_authorities_and_names_are_used() {
    let host = host_with_coracle();
    host.run("echo operators:x:4243:tester >>/etc/group");
    let user = &host.unprivileged();
    for name in AUTHORITIES {
        KeyPair::new_authority(user, &format!("{TLS}/{name}"));
    }
    let authorities = authority_digests(user);
    user.run(&format!("cp -r {TLS} own"));
    let _server = Server::start(
        user,
        "--disable-agent --tls-san api.test --tls-san 203.0.113.5 \
         --write-kubeconfig team/admin.yaml --write-kubeconfig-mode 640 --write-kubeconfig-group operators",
    );
    assert_eq!(authority_digests(user), authorities);
    story!(user =>
        anyone_may_ping_and_fetch_the_ca,
        the_adopted_client_ca_is_trusted,
        the_certificate_has_the_added_names_and_no_others,
        the_kubeconfig_is_written_as_asked,
    );
}

fn stranger(user: &dyn Machine) -> Https<'_> {
    Https::anonymous(user, "own/server-ca.crt")
}

fn anyone_may_ping_and_fetch_the_ca(user: &dyn Machine) {
    let ping = stranger(user).get("/ping").unwrap();
    assert_eq!((ping.status, ping.body.trim()), (200, "pong"));
    let ca = stranger(user).get("/cacerts").unwrap();
    assert_eq!((ca.status, ca.body.trim()), (200, &*user.run("cat own/server-ca.crt")));
}

fn the_adopted_client_ca_is_trusted(user: &dyn Machine) {
    let admin = stranger(user).certificate(&KeyPair::at("own/client-ca").issue_client(
        user,
        "boss",
        "/O=system:masters/CN=boss",
    ));
    wait_for("the default namespace", || admin.get("/api/v1/namespaces/default")?.object());
}

fn the_certificate_has_the_added_names_and_no_others(user: &dyn Machine) {
    for name in ["api.test", "203.0.113.5", "localhost", "kubernetes.default.svc"] {
        assert_eq!(stranger(user).by_name(name).get("/ping").unwrap().status, 200);
    }
    let refusal = stranger(user).by_name("other.test").get("/ping").unwrap_err().to_string();
    assert!(refusal.contains("curl: (60)"), "{refusal}");
}

fn the_kubeconfig_is_written_as_asked(user: &dyn Machine) {
    assert_eq!(user.run("stat -L -c '%a %G' team/admin.yaml"), "640 operators");
    assert_eq!(user.kubectl("--kubeconfig team/admin.yaml auth can-i '*' '*'").run(), "yes");
}
