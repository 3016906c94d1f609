//! Other runtimes, and containerd's settings.

use coracle_tests::cluster::{joining, web_pod};
use coracle_tests::workload::{apply, field, wait_until_ready};
use coracle_tests::{Host, Machine, Server, assert_refused, pod, wait_for, wait_until};
use serde_json::json;

use super::{Site, volumes, wait_for_field};

/// It notes each container that it is asked about.
pub fn install_a_wrapper(host: &Host) {
    host.write("/usr/local/bin/nvidia-container-runtime", "#!/bin/sh\necho \"$*\" >>/root/wrapped\nexec runc \"$@\"\n");
    host.run("chmod +x /usr/local/bin/nvidia-container-runtime; touch wrapped");
}

fn was_wrapped(host: &dyn Machine, pod: &str) -> bool {
    wait_until_ready(host, pod);
    let id = field(host, &format!("pod {pod}"), ".status.containerStatuses[0].containerID");
    host.run("cat wrapped").contains(id.trim_start_matches("containerd://"))
}

pub fn a_runtime_that_was_found_has_a_class(host: &Host) {
    wait_for_field(host, "runtimeclass nvidia", ".handler", "nvidia");
    let mut wrapped = pod("wrapped", "exec sleep 3600");
    wrapped["spec"]["runtimeClassName"] = json!("nvidia");
    apply(host, &[wrapped, pod("plain", "exec sleep 3600")]);
    assert!(was_wrapped(host, "wrapped") && !was_wrapped(host, "plain"));

    // The kubelet would name the device for a device plugin.
    let device = json!({"name": "one", "containerEdits": {"env": ["DEVICE=given"]}});
    host.write(
        "/etc/cdi/test.json",
        &json!({"cdiVersion": "0.5.0", "kind": "example.test/gpu", "devices": [device]}).to_string(),
    );
    let container = json!({
        "metadata": {"name": "device"}, "image": {"image": coracle_tests::IMAGE}, "command": ["true"],
        "CDI_devices": [{"name": "example.test/gpu=one"}],
    });
    host.write("container.json", &container.to_string());
    host.write("sandbox.json", r#"{"metadata": {"name": "plain", "namespace": "default", "uid": "1"}}"#);
    let create = "coracle crictl create --no-pull $(coracle crictl pods -q --name plain) container.json sandbox.json";
    wait_until("DEVICE=given", || host.command(&format!("coracle crictl inspect $({create})")).attempt());
}

pub fn settings_reach_containerd(server: &mut Server) {
    let host = server.machine;
    server.stop();
    assert_refused(host, "coracle server --default-runtime kata", &["kata", "nvidia"]);
    let drop_in = "version = 4\n[plugins.'io.containerd.cri.v1.runtime']\nmax_container_log_line_size = 4242\n";
    host.write("/var/lib/coracle/agent/etc/containerd/config.d/lines.toml", drop_in);
    host.write("/etc/coracle/registries.yaml", "configs:\n  a.test:\n    auth: {username: u, password: p}\n");
    let variables = "CONTAINERD_HTTPS_PROXY=http://127.0.0.1:3128";
    *server = Server::launch_with(
        host,
        variables,
        "server --default-runtime nvidia --default-local-storage-path /opt/volumes",
    )
    .ready();

    apply(host, &volumes::claim_and_pod("default", None, "ReadWriteOnce"));
    assert!(was_wrapped(host, "default"));
    wait_until("kept", || host.command("cat /opt/volumes/pvc-*_default_default/file").attempt());
    assert!(host.run("coracle crictl info").contains("4242"));
    let has_proxy = |program| {
        host.run(&format!("tr '\\0' ' ' </proc/{}/environ", host.find_one(program).unwrap().pid))
            .contains(" HTTPS_PROXY=")
    };
    assert!(has_proxy("containerd") && !has_proxy("kubelet"));
}

pub fn a_node_uses_another_containerd(site: &Site) {
    let (api, node) = (&site.first, &site.second);
    let settings = "version = 4\n[plugins.'io.containerd.cri.v1.images'.pinned_images]\nsandbox = 'localhost/coracle-pause:bundled'\n\
                    [plugins.'io.containerd.cri.v1.runtime']\nrestrict_oom_score_adj = true\n";
    node.write("/etc/containerd/config.toml", settings);
    node.run("coracle ctr --version; ln -s .cache/coracle/bin/* programs; ln -s ~/programs/bin/{containerd*,runc} /usr/local/bin");
    let _containerd = node.start("containerd", "containerd");
    let import = "programs/bin/ctr -n k8s.io images import --local";
    wait_for("the images", || {
        node.command(&format!("{import} programs/pause.tar; {import} /var/lib/coracle/agent/images/*")).attempt()
    });

    let flags = format!(
        "agent {} --container-runtime-endpoint /run/containerd/containerd.sock",
        joining(api, 2, "agent-token", node)
    );
    let _agent = Server::launch(node, &flags).ready();
    apply(api, &[web_pod("theirs", "second")]);
    wait_until_ready(api, "theirs");
    assert!(field(api, "pod theirs", ".status.podIP").starts_with("10.42."));
    assert!(node.find_one("containerd").is_ok() && node.find("kube-proxy").is_empty());
}
