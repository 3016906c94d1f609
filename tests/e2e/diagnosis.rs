//! `coracle status` and `doctor`, the metrics and the JSON log.

use coracle_tests::{Host, HostOptions, Https, Machine, Server, install, wait_for, wait_until};
use serde_json::Value;

use crate::{BARE, host_with_coracle};

/// What a command that finds a fault prints as JSON.
pub fn report(host: &Host, command: &str) -> Value {
    let output = host.command(&format!("coracle {command} -o json")).output().unwrap();
    assert!(!output.status.success(), "it found nothing: {}", output.stdout);
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[test]
fn each_finding_of_the_doctor_has_its_fix() {
    let host = Host::boot_with("node", HostOptions { without_controller: Some("memory") });
    install(&host);
    let _squatter = host.start("httpd", "busybox httpd -f -p 6443");
    wait_until("6443", || host.command("ss -Hltn").attempt());
    host.run("nft add table inet firewalld");
    let fix = |check: &str| {
        let all = report(&host, "check-config");
        let failed = |finding: &&Value| finding["check"] == check && finding["verdict"] == "failure";
        all.as_array().unwrap().iter().find(failed).unwrap_or_else(|| panic!("{check}: {all:#}"))["fix"].to_string()
    };
    assert!(fix("cgroups").contains("cgroup_enable=memory") && fix("cgroups").contains("Raspberry Pi"));
    assert!(fix("ports").contains("6443") && fix("firewall").contains("--add-source=10.42.0.0/16"));
    assert!(host.run("faketime 2001-01-01 coracle doctor || true").contains("failure  clock"));
    host.write("/etc/coracle/config.yaml", "cluster-cdir: 10.50.0.0/16\n");
    assert!(fix("settings").contains("cluster-cidr"));
}

#[test]
fn status_and_metrics_outlast_the_api_and_the_log_can_be_json() {
    let host = host_with_coracle();
    let mut server = Server::start(&host, &format!("{BARE} --log-format json"));
    let snapshot = host.run("coracle snapshot save");
    let status = host.command("coracle status -o json").json().unwrap();
    assert_eq!((&status["state"], &status["last_snapshot"]["name"]), (&"ready".into(), &snapshot.into()));
    assert!(status["datastore"]["size_bytes"].as_i64() > Some(0) && status["datastore"]["is_healthy"] == true);

    const PATH: &str = "/v1-coracle/metrics";
    let anybody = Https::anonymous(&host, "/var/lib/coracle/server/tls/server-ca.crt");
    let scraper =
        anybody.token(&host.run("coracle kubectl create sa scraper >&2; coracle kubectl create token scraper"));
    assert_eq!(
        [&anybody, &anybody.token("wrong"), &scraper].map(|caller| caller.get(PATH).unwrap().status),
        [401, 401, 403]
    );
    host.kubectl("create clusterrolebinding scraper --clusterrole system:monitoring --serviceaccount default:scraper")
        .run();
    wait_until("coracle_component_up{component=\"kube-apiserver\"} 1", || Ok(scraper.get(PATH)?.body));

    let api_server = host.find_one("kube-apiserver").unwrap().pid;
    host.run(&format!("kill -STOP {api_server}"));
    let status = report(&host, "status");
    assert_eq!((&status["api_is_ready"], &status["datastore"]["is_healthy"]), (&false.into(), &true.into()));
    let admin = Https::from_kubeconfig(&host, "/etc/coracle/kubeconfig.yaml").unwrap();
    assert!(
        admin.get(PATH).unwrap().body.lines().any(|line| line.starts_with("coracle_api_ready") && line.ends_with(" 0"))
    );
    host.run(&format!("kill -KILL {api_server}"));
    assert!(wait_for("the API", || host.command("coracle status").attempt()).contains("restarts: 1"));

    server.stop();
    assert_eq!(report(&host, "status")["state"], "stopped");
    assert!(
        server
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|entry| entry["level"].is_string()))
    );
}
