//! What `coracle datastore` offers besides the data: TLS, health, metrics, and the calls of etcd's tools.

use std::fs;
use std::path::Path;
use std::process::Command;

use tonic::Code;

use crate::client::Client;
use crate::programs::{Database, Kind, Server, from_environment, own_address};
use crate::{on_each, pb};

fn shell(folder: &Path, script: &str) -> Result<String, String> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Writes `ca`, and from it `server` (for `ip`) and `client`; and `stranger`, from no CA.
fn make_certificates(folder: &Path, ip: std::net::IpAddr) {
    let script = format!(
        "new() {{ name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $name.key -out $name.crt \"$@\"; }}
         leaf='-addext basicConstraints=CA:FALSE'
         new ca -subj /CN=ca
         new server -subj /CN=server $leaf -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:{ip}
         new client -subj /CN=coracle $leaf -CA ca.crt -CAkey ca.key
         new stranger -subj /CN=coracle $leaf
         chown --reference=. *.key"
    );
    shell(folder, &script).unwrap();
}

#[tokio::test]
async fn only_a_client_with_a_certificate_from_the_ca_is_let_in() {
    let (database, address) = (Database::create(Kind::Sqlite).await, own_address(12379));
    let folder = database.folder.path();
    make_certificates(folder, address.ip());
    let flags = format!(
        "--server-cert-file {0}/server.crt --server-key-file {0}/server.key --trusted-ca-file {0}/ca.crt",
        folder.display()
    );
    let monitor = own_address(18080);
    let server =
        Server::launch(&database.dsn("a"), address, &format!("{flags} --metrics-bind-address {monitor}")).ready().await;
    let health = |identity: &str| {
        shell(folder, &format!("curl -sSf --noproxy '*' --cacert ca.crt {identity} https://{address}/health"))
    };
    assert_eq!(health("--cert client.crt --key client.key").unwrap(), r#"{"health":"true","reason":""}"#);
    assert!(health("").is_err() && health("--cert stranger.crt --key stranger.key").is_err());
    assert!(server.client().get("key").await.is_err(), "it answered without TLS");

    let metrics = shell(folder, &format!("curl -sSf --noproxy '*' {monitor}/metrics")).unwrap();
    assert!(metrics.contains("coracle_datastore_up 1"), "{metrics}");
    assert_eq!(Client::new(monitor).get("key").await.unwrap_err().code(), Code::Unimplemented);
}

#[tokio::test]
async fn postgres_is_reached_with_a_client_certificate_and_is_checked_itself() {
    let mut database = Database::create(Kind::Postgres).await;
    let folder = database.folder.path().to_owned();
    make_certificates(&folder, database.address.ip());
    database.crash();
    let settings =
        "ssl = on\nssl_cert_file = '../server.crt'\nssl_key_file = '../server.key'\nssl_ca_file = '../ca.crt'\n";
    fs::write(folder.join("data/postgresql.auto.conf"), settings).unwrap();
    fs::write(folder.join("data/pg_hba.conf"), "hostssl all all all cert\n").unwrap();
    database.start().await;

    let launch = |ca: &str, more: &str| {
        let flags = format!(
            "--ca-file {0}/{ca}.crt --cert-file {0}/client.crt --key-file {0}/client.key {more}",
            folder.display()
        );
        Server::launch(&format!("postgres://coracle@{}/a", database.address), own_address(12379), &flags)
    };
    assert_eq!(launch("ca", "").ready().await.client().put("key", "value").await.unwrap(), 2);
    assert_eq!(launch("stranger", "--skip-verify").ready().await.client().put("key", "value").await.unwrap(), 3);
    let required = format!("postgres://coracle@{}/a?sslmode=require", database.address);
    let required =
        Server::launch(&required, own_address(12379), &format!("--ca-file {}/stranger.crt", folder.display()));
    for mut misled in [launch("stranger", ""), required] {
        assert!(!misled.process.ended().await.success() && misled.process.log().contains("invalid peer certificate"));
    }
}

async fn the_calls_of_etcds_tools_are_answered(kind: Kind) {
    let database = Database::create(kind).await;
    let server = Server::start(&database.dsn("a")).await;
    let client = server.client();
    for _ in 0..20 {
        client.put("key", vec![7; 200_000]).await.unwrap();
    }
    client.compact(21).await.unwrap();
    let etcdctl = |command: &str| {
        let program = from_environment("CORACLE_TEST_ETCDCTL");
        shell(Path::new("/"), &format!("'{}' --endpoints {} {command} 2>&1", program.display(), server.address))
            .unwrap()
    };
    let status =
        async || client.call::<_, pb::StatusResponse>("Maintenance/Status", pb::StatusRequest {}).await.unwrap();
    let before = status().await;
    assert!(etcdctl("defrag --command-timeout 2m").contains("Finished defragmenting"));
    assert!(kind != Kind::Sqlite || status().await.db_size < before.db_size / 4, "the file did not shrink");
    assert_eq!(client.get("key").await.unwrap().kvs[0].value.len(), 200_000);

    let (id, url) = (before.leader, format!("http://{}", server.address));
    assert_eq!(etcdctl("member list"), format!("{id:x}, started, coracle, , {url}, false\n"));
    assert!(etcdctl("endpoint status --cluster").starts_with(&format!("{url}, {id:x}, 3.7.0, ")));
    assert!(etcdctl("endpoint health").contains("is healthy"));
    assert_eq!(etcdctl("alarm list") + &etcdctl("alarm disarm"), "");
    let hash = etcdctl("endpoint hashkv");
    client.put("key", "other").await.unwrap();
    assert_eq!(etcdctl("endpoint hashkv --rev 21"), hash);
    assert_ne!(etcdctl("endpoint hashkv").split(", ").nth(1), hash.split(", ").nth(1));
    let unknown = client.call::<_, ()>("Cluster/MemberAdd", ()).await.unwrap_err();
    assert_eq!(unknown.code(), Code::Unimplemented);

    let metrics = shell(Path::new("/"), &format!("curl -sSf --noproxy '*' {}/metrics", server.address)).unwrap();
    assert!(metrics.contains("coracle_datastore_revision 22\n"), "{metrics}");
    assert!(
        metrics.contains("coracle_datastore_request_duration_seconds_count{method=\"Put\",outcome=\"ok\"} 21\n"),
        "{metrics}"
    );
}
on_each!(the_calls_of_etcds_tools_are_answered: sqlite = Sqlite, postgres = Postgres, mariadb = MariaDb);
