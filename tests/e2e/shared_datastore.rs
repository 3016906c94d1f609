//! Servers on a datastore that is not their own file, and on a disk that fills up.

use anyhow::ensure;
use coracle_tests::workload::{self, GREETING, fetch_from_client, field};
use coracle_tests::{Host, KeyPair, Machine, NODE_ADDRESS, OUTSIDE_ADDRESS, Server, Service, Signal};
use coracle_tests::{assert_refused, install, install_example_image, wait_for, wait_until};

use crate::backups::a_snapshot_undoes_what_followed;
use crate::{BARE, host_with_coracle};

const PASSWORD: &str = "hunter2";
const AS_TESTER: &str = "setpriv --reuid tester --regid tester --clear-groups";

/// A database on the second host, and its DSN.
type Database<'h> = (Box<dyn Service + 'h>, String);

fn postgres(host: &Host) -> Database<'_> {
    let bin = host.run("dirname \"$(realpath \"$(ls /usr/lib/postgresql/*/bin/initdb /usr/bin/initdb 2>/dev/null | tail -n 1)\")\" || true");
    host.run(&format!(
        "cd /tmp; echo {PASSWORD} >password; {AS_TESTER} {bin}/initdb -D data -U coracle --pwfile password --no-sync --no-locale
         echo 'host all all all scram-sha-256' >data/pg_hba.conf"
    ));
    let mut server =
        host.start("postgres", &format!("{AS_TESTER} {bin}/postgres -D /tmp/data -k /tmp -h {OUTSIDE_ADDRESS}"));
    server.wait_for_log("ready to accept connections");
    (server, format!("postgres://coracle:{PASSWORD}@{OUTSIDE_ADDRESS}/cluster"))
}

fn mariadb(host: &Host) -> Database<'_> {
    let flags = "--no-defaults --datadir=/tmp/data --skip-name-resolve";
    host.write(
        "/tmp/user.sql",
        &format!("CREATE USER coracle IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO coracle;\n"),
    );
    host.run(&format!("cd /tmp; {AS_TESTER} mariadb-install-db {flags} --skip-test-db"));
    let mut server =
        host.start("mariadb", &format!("{AS_TESTER} mariadbd {flags} --socket=/tmp/socket --init-file=/tmp/user.sql"));
    server.wait_for_log("ready for connections");
    (server, format!("mysql://coracle:{PASSWORD}@tcp({OUTSIDE_ADDRESS}:3306)/cluster"))
}

#[test]
fn two_servers_on_postgres_survive_the_loss_of_one() {
    two_servers_survive_the_loss_of_one(postgres);
}

#[test]
fn a_snapshot_is_restored_into_postgres() {
    let host = host_with_coracle();
    let other = host.connect_outside();
    let (_database, dsn) = postgres(&other);
    let flags = format!("{BARE} --token shared --datastore-endpoint {dsn}");
    let _server = a_snapshot_undoes_what_followed(&host, Server::start(&host, &flags), &flags);
    assert_refused(
        &host,
        &format!("coracle server {flags} -d other --https-listen-port 7443 --cluster-domain other"),
        &["cluster-domain is other here"],
    );
}

#[test]
fn two_servers_on_mysql_survive_the_loss_of_one() {
    two_servers_survive_the_loss_of_one(mariadb);
}

fn api_addresses(host: &Host, expected: &[&str]) {
    wait_for("the API's endpoints", || {
        let found =
            host.kubectl("get endpointslice kubernetes -o jsonpath='{.endpoints[*].addresses[0]}'").attempt()?;
        ensure!(found == expected.join(" "), "they are {found}");
        Ok(())
    });
}

fn two_servers_survive_the_loss_of_one(start_database: fn(&Host) -> Database) {
    let node = host_with_coracle();
    let other = node.connect_outside();
    let (_database, dsn) = start_database(&other);
    install(&other);
    install_example_image(&node);
    for host in [&node, &other] {
        host.write("/etc/coracle/config.yaml", &format!("token: shared\ndatastore-endpoint: {dsn}\n"));
    }

    // Both start at once, on a database that does not exist yet.
    let mut second = other.start("coracle", "coracle server --disable-agent");
    let mut first = Server::start(&node, "");
    second.wait_for_log("Coracle is ready");
    let authorities = "cd /var/lib/coracle/server; sha256sum token tls/*-ca.{crt,key} tls/service.key";
    assert_eq!(node.run(authorities), other.run(authorities));
    assert_eq!((first.log() + &second.log()).matches("created a new cluster").count(), 1);
    workload::the_example_is_served_by_name(&node);
    assert_eq!(field(&other, "pod client", ".metadata.uid"), field(&node, "pod client", ".metadata.uid"));
    api_addresses(&node, &[OUTSIDE_ADDRESS, NODE_ADDRESS]);
    assert!(!node.run("ps -e -ww -o args=; cat /var/lib/coracle/logs/* /var/log/services/*").contains(PASSWORD));

    // Restarting the first leaves the second as the leader. Then the second is lost.
    first.stop();
    wait_for("the second server to lead", || {
        for lease in ["kube-controller-manager", "kube-scheduler"] {
            let holder = field(&other, &format!("-n kube-system lease {lease}"), ".spec.holderIdentity");
            ensure!(holder.starts_with("outside_"), "{lease} is held by {holder}");
        }
        Ok(())
    });
    let mut first = Server::start(&node, "");
    second.stop(Signal::SIGKILL);

    api_addresses(&node, &[NODE_ADDRESS]);
    node.kubectl("scale deployment hello --replicas 2").run();
    wait_until("2", || node.kubectl("get deployment hello -o jsonpath='{.status.readyReplicas}'").attempt());
    wait_until(GREETING, || fetch_from_client(&node, "http://hello"));
    node.kubectl("scale deployment hello --replicas 1").run();
    wait_for("one replica", || {
        let pods = node.kubectl("get pods -l app=hello -o name").attempt()?;
        ensure!(pods.lines().count() == 1, "there are {pods}");
        Ok(())
    });
    workload::run_applications(&node);
    workload::killall_leaves_nothing(&mut first);
}

#[test]
fn a_server_on_an_external_etcd_keeps_its_keys_there() {
    let host = host_with_coracle();
    let ca = KeyPair::new_authority(&host, "ca");
    ca.issue_client(&host, "client", "/CN=coracle");
    ca.issue_server(&host, "etcd", "127.0.0.1");
    // This unpacks the programs.
    host.run("coracle kubectl version --client");
    let urls = "--listen-client-urls https://127.0.0.1:2379 --advertise-client-urls https://127.0.0.1:2379";
    let tls = "--cert-file etcd.crt --key-file etcd.key --trusted-ca-file ca.crt --client-cert-auth";
    let _etcd =
        host.start("etcd", &format!("{} --data-dir etcd {urls} {tls}", host.run("echo .cache/coracle/bin/*/bin/etcd")));

    // The first member is down.
    let flags = "--disable-agent --datastore-endpoint https://127.0.0.1:2479,https://127.0.0.1:2379 \
                 --datastore-cafile ca.crt --datastore-certfile client.crt --datastore-keyfile client.key";
    let server = Server::start(&host, flags);
    assert!(server.log().contains("no storage endpoint is started"), "{}", server.log());
    assert!(!host.path("/var/lib/coracle/server/db").exists());
    a_snapshot_undoes_what_followed(&host, server, flags).stop();

    host.run("cp /etc/coracle/kubeconfig.yaml old.yaml; rm -r /var/lib/coracle/server/tls");
    assert_refused(&host, &format!("coracle server {flags} --token wrong"), &["token"]);
    let _server = Server::start(&host, flags);
    host.kubectl("--kubeconfig old.yaml get configmap kept").run();
}

#[test]
fn on_a_full_disk_reads_and_deletes_go_on_and_writes_resume_by_themselves() {
    let host = host_with_coracle();
    host.run("mkdir -p /var/lib/coracle/server/db; mount -t tmpfs -o size=64m none /var/lib/coracle/server/db");
    let mut server = Server::start(&host, "--disable-agent");
    host.run("head -c 600000 /dev/urandom >blob; coracle kubectl create configmap early --from-file blob");
    host.run("cat /dev/zero >/var/lib/coracle/server/db/filler || true");

    let mut names = 0..;
    let mut create =
        || host.kubectl(&format!("create configmap c{} --from-file blob", names.next().unwrap())).attempt();
    let refusal = (0..40).find_map(|_| create().err()).expect("the disk never filled up").to_string();
    assert!(refusal.contains("database space exceeded"), "{refusal}");
    server.wait_for_log("the datastore's disk is full");
    host.kubectl("get configmap early").run();
    host.kubectl("delete configmap early").run();

    host.run("rm /var/lib/coracle/server/db/filler");
    wait_for("writes to resume", create);
}
