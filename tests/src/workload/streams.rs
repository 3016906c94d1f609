//! The parts of the API that are more than a request and an answer, all through port 6443.

use serde_json::json;

use super::{GREETING, apply, wait_until_ready};
use crate::{Machine, pod, wait_for, wait_until};

/// kubectl has two protocols for streams, and clients of both are about.
const WEBSOCKETS: [bool; 2] = [true, false];

pub(super) fn exec_carries_input_output_and_status(machine: &dyn Machine) {
    for websockets in WEBSOCKETS {
        let script = format!(
            "KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} \
             coracle kubectl exec -i client -- sh -c 'tr a-z A-Z; echo aside >&2; exit 3'"
        );
        let output = machine.command(&script).input("quiet").output().expect("exec did not end");
        assert_eq!((output.status.code(), &*output.stdout), (Some(3), "QUIET"), "{output:?}");
        assert!(output.stderr.contains("aside"), "{output:?}");
    }
}

pub(super) fn logs_show_what_a_container_printed(machine: &dyn Machine) {
    machine.start("logs", "coracle kubectl logs --follow deployment/hello").wait_for_log(GREETING);
}

pub(super) fn attach_reaches_the_main_process(machine: &dyn Machine) {
    let mut echo = pod("echo", "read line; echo \"heard $line\"; cat");
    echo["spec"]["restartPolicy"] = json!("Never");
    echo["spec"]["containers"][0]["stdin"] = json!(true);
    echo["spec"]["containers"][0]["stdinOnce"] = json!(true);
    apply(machine, &[echo]);
    wait_until_ready(machine, "echo");

    // The end of input would detach before the answer is in. A pipe that kubectl holds both ends of has no end.
    let attach = "mkfifo /tmp/attach; exec 0<>/tmp/attach; echo this >&0; exec coracle kubectl attach -i echo";
    machine.start("attach", &format!("bash -c '{attach}'")).wait_for_log("heard this");
    machine.kubectl("delete pod echo").run();
}

pub(super) fn cp_copies_both_ways(machine: &dyn Machine) {
    machine.run("head -c 3M /dev/urandom >sent; coracle kubectl cp sent client:/tmp/copy");
    // The kubelet closes its socket as soon as it has written the output. If that takes so long to read that a ping is
    // due, the reset cuts the copy short before it reaches Coracle. Only that, by the API server's own word, is repeated.
    let resets =
        || machine.run("grep -c ':10250: read: connection reset' /var/lib/coracle/logs/kube-apiserver.log || true");
    wait_for("a copy that the kubelet does not cut short", || {
        let before = resets();
        let copied = machine.kubectl("cp client:/tmp/copy received").attempt();
        assert!(copied.is_ok() || resets() != before, "{copied:?}");
        copied
    });
    machine.run("cmp sent received");
}

pub(super) fn port_forward_reaches_a_service(machine: &dyn Machine) {
    for (websockets, port) in WEBSOCKETS.into_iter().zip(18080..) {
        let command = format!("env KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} coracle kubectl port-forward");
        let mut forward = machine.start(&format!("forward-{port}"), &format!("{command} service/hello {port}:80"));
        forward.wait_for_log("Forwarding from 127.0.0.1");
        wait_until(GREETING, || machine.command(&format!("curl -sS -m 5 127.0.0.1:{port}")).attempt());
    }
}

pub(super) fn a_watch_sees_a_change(machine: &dyn Machine) {
    let mut watch = machine.start("watch", "coracle kubectl get configmaps --watch -o name");
    watch.wait_for_log("configmap/kube-root-ca.crt");
    machine.kubectl("create configmap news").run();
    watch.wait_for_log("configmap/news");
}
