//! The class `local-path`.

use coracle_tests::workload::{apply, field, wait_until_ready};
use coracle_tests::{Host, Machine, pod};
use serde_json::{Value, json};

use super::{object, wait_for_event, wait_for_field, wait_until_gone};

pub fn claim_and_pod(name: &str, class: Option<&str>, mode: &str) -> [Value; 2] {
    let spec = json!({"storageClassName": class, "accessModes": [mode], "resources": {"requests": {"storage": "1Mi"}}});
    let mut user = pod(name, "echo kept >/data/file; ln -s /root/precious /data/link; exec sleep 3600");
    user["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    user["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    [object("v1", "PersistentVolumeClaim", name, spec), user]
}

pub fn delete_removes_only_the_volume_and_retain_nothing(host: &Host) {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "keep"},
        "provisioner": "rancher.io/local-path", "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Retain",
    });
    let [claim, user] = claim_and_pod("deleted", None, "ReadWriteOnce");
    apply(host, &[class, claim]);
    wait_for_event(host, "deleted", "waiting for first consumer");
    apply(
        host,
        &[
            &[user][..],
            &claim_and_pod("retained", Some("keep"), "ReadWriteOnce"),
            &claim_and_pod("shared", None, "ReadWriteMany"),
        ]
        .concat(),
    );
    wait_for_event(host, "shared", "ask for ReadWriteOnce");
    let [(deleted, folder), (retained, kept)] = ["deleted", "retained"].map(|name| {
        wait_until_ready(host, name);
        let volume = format!("pv {}", field(host, &format!("pvc {name}"), ".spec.volumeName"));
        assert_eq!(field(host, &volume, ".spec.nodeAffinity..values[0]"), "node");
        let folder = field(host, &volume, ".spec.local.path");
        (volume, folder)
    });
    assert!(folder.starts_with("/var/lib/coracle/storage/pvc-"), "{folder}");

    host.kubectl("delete pods deleted retained shared").run();
    host.run(&format!("mkdir precious {folder}/mounted; touch precious/file; mount --bind precious {folder}/mounted"));
    host.kubectl("delete pvc deleted retained shared").run();
    wait_for_event(host, &deleted[3..], "is still mounted");
    host.run(&format!("umount {folder}/mounted"));
    wait_until_gone(host, &deleted);
    wait_for_field(host, &retained, ".status.phase", "Released");
    host.kubectl(&format!("delete {retained}")).run();
    assert_eq!(host.run(&format!("test ! -e {folder}; ls precious; cat {kept}/file")), "file\nkept");
}
