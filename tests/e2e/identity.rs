//! Port 6443 tells the API server who is calling. Nothing that a caller sends may sway that.

use anyhow::Context;
use coracle_tests::{Https, KeyPair, Machine, Reply, Server, story, wait_for};
use serde_json::{Value, json};

use crate::{TLS, host_with_coracle};

const ROBOT: &str = "system:serviceaccount:default:robot";
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
  - level: Metadata
    resources: [{group: authentication.k8s.io, resources: [selfsubjectreviews]}]
";

const CLAIMS: [&str; 4] =
    ["X-Remote-User: system:admin", "X-Remote-Group: system:masters", "X-Remote-Uid: 0", "X-Remote-Extra-Scopes: all"];
/// A proxy drops the headers that `Connection` names. It must not drop its own, nor take an upgrade as a way around.
const CONNECTIONS: [&[&str]; 3] = [
    &[],
    &["Connection: X-Remote-User, X-Remote-Group, X-Remote-Uid, X-Remote-Extra-Scopes"],
    &["Connection: Upgrade, X-Remote-User, X-Remote-Group", "Upgrade: websocket"],
];

struct Callers<'m> {
    user: &'m dyn Machine,
    anonymous: Https<'m>,
    /// Has a service account's token.
    robot: Https<'m>,
    /// Has a client certificate, and no role.
    alice: Https<'m>,
}

#[test]
fn callers_are_who_their_credentials_say() {
    let host = host_with_coracle();
    let user = &host.unprivileged();
    user.write("audit.yaml", AUDIT_POLICY);
    let audit = "--kube-apiserver-arg audit-log-path=/home/tester/audit.log \
                 --kube-apiserver-arg audit-policy-file=/home/tester/audit.yaml";
    let _server = Server::start(user, &format!("--disable-agent {audit}"));
    user.kubectl("create serviceaccount robot").run();
    let anonymous = Https::anonymous(user, &format!("{TLS}/server-ca.crt"));
    let robot = anonymous.token(&user.kubectl("create token robot").run());
    let alice = anonymous.certificate(&issue(user, "client-ca", "/O=readers/CN=alice"));
    let callers = Callers { user, anonymous, robot, alice };
    story!(&callers =>
        headers_give_no_identity,
        headers_change_no_identity,
        a_certificate_of_another_ca_counts_for_nothing,
        the_audit_log_has_the_real_user_and_address,
        a_node_may_register_only_itself,
    );
}

/// A client certificate from one of the cluster's own CAs.
fn issue(user: &dyn Machine, authority: &str, subject: &str) -> KeyPair {
    KeyPair::at(&format!("{TLS}/{authority}")).issue_client(user, &user.run("mktemp"), subject)
}

fn review(caller: &Https) -> Reply {
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    caller.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &request).unwrap()
}

fn identity(reply: &Reply) -> Value {
    reply.object().unwrap()["status"]["userInfo"].take()
}

#[track_caller]
fn assert_unknown(reply: &Reply, case: &str) {
    let anonymous = reply.status == 403 && reply.body.contains("system:anonymous");
    assert!(reply.status == 401 || anonymous, "{case}: {reply:?}");
}

/// Asks who `caller` is, in each way of claiming to be someone else.
fn forgeries(caller: &Https) -> Vec<(String, Reply)> {
    // HTTP/2 has no `Connection`.
    let over_http1 = CONNECTIONS.into_iter().map(|connection| ("1.1", connection));
    let mut replies = Vec::new();
    for (version, connection) in over_http1.chain([("2", &[][..])]) {
        for claims in [&CLAIMS[..], &CLAIMS[1..], &[]] {
            let headers = [claims, connection].concat();
            let forger = headers.iter().fold(caller.with(&[&format!("--http{version}")]), |next, one| next.header(one));
            let reply = review(&forger);
            assert_eq!(reply.version, version);
            replies.push((format!("HTTP/{version} with {headers:?}"), reply));
        }
    }
    replies
}

fn headers_give_no_identity(callers: &Callers) {
    for (case, reply) in forgeries(&callers.anonymous) {
        assert_unknown(&reply, &case);
    }
}

fn headers_change_no_identity(callers: &Callers) {
    for (caller, name, group) in
        [(&callers.robot, ROBOT, "system:serviceaccounts"), (&callers.alice, "alice", "readers")]
    {
        let honest = identity(&review(caller));
        assert_eq!(honest["username"], name);
        assert!(honest["groups"].as_array().unwrap().contains(&json!(group)), "{honest}");
        for (case, reply) in forgeries(caller) {
            assert_eq!(identity(&reply), honest, "{case}");
        }
    }
}

/// The front proxy's CA is among them: the API server would believe its holder's headers, but port 6443 must not.
fn a_certificate_of_another_ca_counts_for_nothing(callers: &Callers) {
    let subject = "/O=system:masters/CN=system:auth-proxy";
    let foreign = KeyPair::new_authority(callers.user, "foreign-ca").issue_client(callers.user, "foreign", subject);
    for pair in [foreign, issue(callers.user, "server-ca", subject), issue(callers.user, "request-header-ca", subject)]
    {
        assert_unknown(&review(&callers.anonymous.certificate(&pair).header(CLAIMS[0])), &pair.cert());
        assert_eq!(identity(&review(&callers.robot.certificate(&pair).header(CLAIMS[0])))["username"], ROBOT);
    }
}

fn the_audit_log_has_the_real_user_and_address(callers: &Callers) {
    // Not 127.0.0.1, from which the API server sees every request arrive.
    const SOURCE: &str = "127.0.0.7";
    const FORGED: [&str; 2] = ["X-Forwarded-For: 203.0.113.66", "X-Real-IP: 203.0.113.66"];
    for (caller, name) in [(&callers.robot, ROBOT), (&callers.alice, "alice")] {
        for header in FORGED.into_iter().chain(["Connection: X-Forwarded-For"]) {
            let agent = format!("{name} with {header}");
            review(&caller.with(&["--http1.1", "--interface", SOURCE, "--user-agent", &agent]).header(header));
            let event = wait_for("the audit event", || {
                let log = callers.user.run("cat audit.log");
                let mut events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
                events.find(|event| event["userAgent"] == *agent).context("it is not in the log")
            });
            assert_eq!((&event["user"]["username"], &event["sourceIPs"][0]), (&json!(name), &json!(SOURCE)), "{event}");
            assert!(!event["sourceIPs"].to_string().contains("203.0.113.66"), "{event}");
        }
    }
}

fn a_node_may_register_only_itself(callers: &Callers) {
    let node = callers.anonymous.certificate(&issue(callers.user, "client-ca", "/O=system:nodes/CN=system:node:one"));
    let register = |name| node.post("/api/v1/nodes", &json!({"metadata": {"name": name}})).unwrap();
    register("one").object().unwrap();
    let refusal = register("two");
    assert!(refusal.status == 403 && refusal.body.contains("is not allowed to modify node"), "{refusal:?}");
}
