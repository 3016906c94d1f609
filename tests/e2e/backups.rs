//! Snapshots, and restores from them.

use coracle_tests::cluster::SERVER_DIR;
use coracle_tests::workload::field;
use coracle_tests::{Host, Lan, Machine, Server, Service, assert_refused, program, wait_for, wait_until};
use serde_json::json;

use crate::BARE;

const SECRET_KEY: &str = "open-sesame";

/// SeaweedFS, which checks signatures, with the bucket `backups`.
fn start_s3(host: &Host) -> Box<dyn Service + '_> {
    host.upload(&program("CORACLE_TEST_WEED"), "/usr/local/bin/weed");
    let identity = json!({"name": "test", "credentials": [{"accessKey": "test", "secretKey": SECRET_KEY}], "actions": ["Admin", "Read", "Write", "List"]});
    host.write("/tmp/s3.json", &json!({"identities": [identity]}).to_string());
    let flags =
        "-ip 127.0.0.1 -dir /var/lib/s3 -master.volumeSizeLimitMB 64 -volume.max 20 -s3 -s3.config /tmp/s3.json";
    host.run("mkdir -p /var/lib/s3");
    let service = host.start("s3", &format!("weed server {flags}"));
    let curl = format!(
        "curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 -u test:{SECRET_KEY} -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -X PUT"
    );
    // The bucket may exist already.
    let write = format!("{curl} 127.0.0.1:8333/backups || true; {curl} -d x 127.0.0.1:8333/backups/other");
    wait_for("the bucket", || host.command(&write).attempt());
    host.write(
        "/etc/coracle/config.yaml",
        &format!(
            "etcd-s3: true\netcd-s3-endpoint: 127.0.0.1:8333\netcd-s3-insecure: true\netcd-s3-bucket: backups\n\
             etcd-s3-folder: /a site/\netcd-s3-access-key: test\netcd-s3-secret-key: {SECRET_KEY}\n"
        ),
    );
    service
}

pub fn version(host: &Host, name: &str) -> i64 {
    field(host, &format!("configmap {name}"), ".metadata.resourceVersion").parse().unwrap()
}

/// Restores over a stopped server's datastore, and requires that `kept` is back and `later` is gone.
pub fn a_snapshot_undoes_what_followed<'h>(host: &'h Host, mut server: Server<'h>, flags: &str) -> Server<'h> {
    host.kubectl("create configmap kept --from-literal a=b").run();
    let (name, uid) = (host.run("coracle etcd-snapshot save"), field(host, "configmap kept", ".metadata.uid"));
    host.kubectl("create configmap later").run();
    let last = version(host, "later");
    server.stop();
    host.run(&format!("coracle server {flags} --cluster-reset --cluster-reset-restore-path {name}"));
    let server = Server::start(host, flags);
    assert_eq!(field(host, "configmap kept", ".metadata.uid"), uid);
    assert!(version(host, "kept") > last && host.kubectl("get configmap later").attempt().is_err());
    host.run(&format!("find {SERVER_DIR}/db -name 'replaced-*' | grep ."));
    server
}

#[test]
fn a_snapshot_in_s3_and_the_token_bring_a_cluster_back_on_a_new_host() {
    let lan = Lan::boot();
    let (old, new) = (lan.host("old", 2), lan.host("new", 3));
    let s3 = start_s3(&old);
    let server = a_snapshot_undoes_what_followed(&old, Server::start(&old, BARE), BARE);
    let (token, uid, last) = (
        old.run(&format!("cat {SERVER_DIR}/token")),
        field(&old, "configmap kept", ".metadata.uid"),
        version(&old, "kept"),
    );
    let [doomed, name] = [(); 2].map(|()| old.run("coracle snapshot save --name manual"));
    assert_eq!(old.run("coracle snapshot prune --name manual --snapshot-retention 1").matches(&doomed).count(), 2);
    assert!(old.run("coracle snapshot ls").contains(&format!("s3://backups/a site/{name}")));
    assert_refused(&old, "coracle snapshot delete ../coracle.db", &["there is no snapshot"]);
    assert_refused(&old, "coracle snapshot ls --s3-secret-key wrong", &["403", "127.0.0.1:8333"]);
    assert!(!server.log().contains(SECRET_KEY));

    // The S3 server moves to the new host's loopback, and nothing else does.
    old.run(&format!("head -c -100 {SERVER_DIR}/db/snapshots/{name} >/tmp/cut"));
    new.upload(&old.path("/tmp/cut"), "/tmp/cut");
    drop((server, s3));
    old.run("tar -C /var/lib -Scf /tmp/s3.tar s3");
    new.upload(&old.path("/tmp/s3.tar"), "/tmp/s3.tar");
    new.run("tar -C /var/lib -xf /tmp/s3.tar");
    let _s3 = start_s3(&new);

    let restore = |token: &str, path: &str| {
        format!(
            "coracle server {BARE} --cluster-init --token {token} --cluster-reset --cluster-reset-restore-path '{path}'"
        )
    };
    let files = || new.run("find /var/lib/coracle /var/tmp -type f -exec sha256sum {} +");
    let before = files();
    assert_refused(&new, &restore(&token, "/tmp/cut"), &["cut short"]);
    assert_refused(&new, &restore("wrong", &name), &["not this cluster's"]);
    assert_eq!(files(), before);

    new.run(&restore(&token, &name));
    let mut server =
        Server::start(&new, &format!("{BARE} --etcd-snapshot-schedule-cron '@every 1s' --etcd-snapshot-retention 2"));
    assert_eq!(field(&new, "configmap kept", ".metadata.uid"), uid);
    assert!(version(&new, "kept") > last);
    new.write("/tmp/old.yaml", &old.run("cat /etc/coracle/kubeconfig.yaml"));
    new.kubectl("--kubeconfig /tmp/old.yaml get configmap kept").run();

    wait_for("four scheduled snapshots", || {
        anyhow::ensure!(server.log().matches("saved a snapshot").count() >= 4, "there are fewer");
        Ok(())
    });
    wait_until("[4]", || new.command("echo \"[$(coracle snapshot ls | grep -c ^etcd-snapshot-new-)]\"").attempt());
    server.stop();
    assert_eq!(new.run(&format!("coracle snapshot delete {name}")), format!("deleted s3://backups/a site/{name}"));
}
