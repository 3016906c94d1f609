//! `coracle upgrade`

use coracle_tests::cluster::{SERVER_DIR, web_pod};
use coracle_tests::release::{self, ARCHITECTURE, URL, write_impostor};
use coracle_tests::workload::{apply, field, start_node, wait_until_ready};
use coracle_tests::{Host, Machine, Server, assert_refused, pod, wait_for, wait_until};
use serde_json::json;

#[test]
fn an_upgrade_keeps_the_pods_and_one_that_fails_is_rolled_back_with_the_data_whole() {
    let host = Host::boot("node");
    // As OpenRC leaves them.
    host.run("mount --make-rprivate /");
    let mut server = start_node(&host);
    let mut mounter = pod("mounter", "mkdir /shared/new; mount -t tmpfs from-a-pod /shared/new; exec sleep 9999");
    mounter["spec"]["volumes"] = json!([{"name": "shared", "hostPath": {"path": "/opt"}}]);
    mounter["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    mounter["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "shared", "mountPath": "/shared", "mountPropagation": "Bidirectional"}]);
    apply(&host, &[web_pod("web", "node"), mounter]);
    wait_until_ready(&host, "web");
    wait_until("from-a-pod", || host.command("findmnt /opt/new").attempt());

    let release = || host.run("coracle status -o json | jq -r .release");
    let container =
        || (field(&host, "pod web", ".status.containerStatuses[0].containerID"), host.find_one("httpd").unwrap());
    let (old, kept, sum) = (release(), container(), host.run("sha256sum </usr/local/bin/coracle"));
    let kubernetes = old.rsplit(' ').next().unwrap().trim_end_matches(')');
    let is_as_before = |written: &str| {
        host.kubectl(&format!("get configmap {written}")).run();
        assert_eq!(
            (release(), container(), host.run("sha256sum </usr/local/bin/coracle")),
            (old.clone(), kept.clone(), sum.clone())
        );
    };

    eprintln!("-- what is refused before anything stops");
    release::write_successor(&host, "/opt/next");
    release::publish(&host, "/opt/next", "/opt/release");
    let _releases = release::serve(&host);
    let api_server = host.find("kube-apiserver");
    host.run(&format!("head -c -1000 /opt/release/coracle-{ARCHITECTURE} >/opt/cut"));
    write_impostor(&host, "/opt/far", "v1.99.0", "");
    assert_refused(&host, &format!("coracle upgrade --from {URL} --sha256 00"), &["checksum"]);
    assert_refused(&host, &format!("coracle upgrade --from {URL}/none"), &["cannot fetch", "404"]);
    assert_refused(&host, "coracle upgrade --from /opt/cut", &["damaged"]);
    assert_refused(&host, "coracle upgrade --from /opt/far", &["too far"]);
    assert!(host.run("coracle upgrade --from /usr/local/bin/coracle").contains("runs already"));
    assert_eq!(host.find("kube-apiserver"), api_server);

    eprintln!("-- a release that ruins the database, and then cannot start");
    host.kubectl("create configmap first").run();
    write_impostor(&host, "/opt/vandal", kubernetes, &format!("echo ruined >{SERVER_DIR}/db/coracle.db"));
    assert_refused(&host, "coracle upgrade --from /opt/vandal", &["exit status: 1", "rolled back", "runs again"]);
    is_as_before("first");

    eprintln!("-- the power goes after a trial has taken a write");
    let slow =
        format!("cp /opt/release/coracle-{ARCHITECTURE} /opt/real; CORACLE_LOG_FORMAT=json exec /opt/real \"$@\"");
    write_impostor(
        &host,
        "/opt/slow",
        kubernetes,
        &format!("{slow} --kube-scheduler-arg bind-address=127.0.0.1 --kube-scheduler-arg master=https://127.0.0.1:1"),
    );
    let mut command = host.start("upgrade", "coracle upgrade --from /opt/slow");
    server.wait_for_log(r#""message":"starting the node""#);
    wait_for("a write", || host.kubectl("create configmap second").attempt());
    server.kill();
    let mut server = Server::start(&host, "");
    command.wait_for_log("stopped during the trial");
    is_as_before("second");

    eprintln!("-- an upgrade from a pod");
    let bundles = || host.run("ls /var/lib/coracle/bin").lines().count();
    let mut caller = pod("caller", &format!("chroot /host /usr/local/bin/coracle upgrade --from {URL}"));
    (caller["spec"]["hostNetwork"], caller["spec"]["restartPolicy"]) = (json!(true), json!("Never"));
    caller["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
    caller["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
    apply(&host, &[caller]);
    wait_until("Upgraded to", || host.kubectl("logs caller").attempt());
    assert!(release() != old && container() == kept && bundles() == 2);
    host.run(&format!(
        "cmp /usr/local/bin/coracle /opt/release/coracle-{ARCHITECTURE}; coracle snapshot ls | grep pre-upgrade"
    ));
    host.kubectl("delete pods --all").run();
    wait_for("the old bundle to go", || (bundles() == 1).then_some(()).ok_or_else(|| anyhow::anyhow!("it is there")));
    server.stop();
}
