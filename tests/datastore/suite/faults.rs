//! What happens to a database server, and to a server that shares one.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::programs::{Database, Kind, PASSWORD, Server, own_address};
use crate::{eventually, on_each, pb};

async fn a_restart_of_the_database_is_ridden_out(kind: Kind) {
    let mut database = Database::create(kind).await;
    let server = Server::start(&database.dsn("a")).await;
    let client = server.client();
    assert_eq!(client.put("key", "before").await.unwrap(), 2);
    let mut watch = client.watch_all(0).await.unwrap();

    database.crash();
    assert_eq!(watch.message().await.unwrap_err().message(), "etcdserver: no leader");
    let (during, ()) = tokio::join!(client.put("key", "during"), database.start());
    assert_eq!(during.unwrap(), 3);
    let resumed = client.watch_all(3).await.unwrap().message().await.unwrap().unwrap();
    assert_eq!(resumed.events[0].kv.as_ref().unwrap().value, "during");
    assert!(!server.process.log().contains(PASSWORD));
}
on_each!(a_restart_of_the_database_is_ridden_out: postgres = Postgres, mariadb = MariaDb);

async fn a_lease_outlasts_an_outage_if_it_is_renewed_afterwards(kind: Kind) {
    let mut database = Database::create(kind).await;
    let server = Server::start(&database.dsn("a")).await;
    let (client, grant) = (server.client(), pb::LeaseGrantRequest { id: 7, ttl: 3 });
    let mut watch = client.watch_all(0).await.unwrap();
    client.call::<_, pb::LeaseGrantResponse>("Lease/LeaseGrant", grant).await.unwrap();
    database.crash();
    // This takes as long as the lease lasts.
    watch.message().await.unwrap_err();
    database.start().await;
    client.put("key", "value").await.unwrap();
    let renewed: pb::LeaseKeepAliveResponse =
        client.call("Lease/LeaseKeepAlive", pb::LeaseKeepAliveRequest { id: 7 }).await.unwrap();
    assert_eq!(renewed.ttl, 3);
}
on_each!(a_lease_outlasts_an_outage_if_it_is_renewed_afterwards: postgres = Postgres, mariadb = MariaDb);

#[tokio::test]
async fn a_statement_that_the_database_keeps_refusing_is_reported() {
    let database = Database::create(Kind::MariaDb).await;
    database.run_mariadb("SET GLOBAL max_allowed_packet = 16384");
    let mut server = Server::start(&database.dsn("a")).await;
    let client = server.client();
    tokio::select! {
        outcome = client.put("key", vec![7; 100_000]) => panic!("the put ended first: {outcome:?}"),
        () = server.process.wait_for_log("cannot write to the database") => {}
    }
}

#[tokio::test]
async fn a_primary_that_is_demoted_serves_no_more_reads() {
    let database = Database::create(Kind::MariaDb).await;
    let mut server = Server::start(&database.dsn("a")).await;
    database.run_mariadb("SET GLOBAL read_only = 1");
    server.process.wait_for_log("it is read-only").await;
}

#[tokio::test]
async fn a_full_database_server_stops_only_the_writes_that_need_room() {
    let database = Database::create(Kind::MariaDb).await;
    let server = Server::start(&database.dsn("a")).await;
    let client = server.client();
    client.put("key", "value").await.unwrap();
    let refuse_puts = "DELIMITER //
        CREATE TRIGGER a.is_full BEFORE INSERT ON a.coracle_log FOR EACH ROW
        IF NEW.kind = 1 THEN SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114; END IF //";
    database.run_mariadb(refuse_puts);
    let delete = pb::DeleteRangeRequest { key: "key".into(), ..Default::default() };
    let (put, delete) =
        tokio::join!(client.put("other", "value"), client.call::<_, pb::DeleteRangeResponse>("KV/DeleteRange", delete));
    assert_eq!((put.unwrap_err().message(), delete.unwrap().deleted), ("etcdserver: mvcc: database space exceeded", 1));
    database.run_mariadb("DROP TRIGGER a.is_full");
    eventually("room again", async || client.put("other", "value").await.ok()).await;
}

async fn a_database_that_went_back_in_time_is_named(kind: Kind) {
    let mut database = Database::create(kind).await;
    let dsn = database.dsn("a");
    let mut servers = [Server::start(&dsn).await, Server::start(&dsn).await, Server::start(&dsn).await];
    let folder = database.folder.path().to_owned();
    let mut while_down = async |script: &str| {
        database.crash();
        assert!(Command::new("sh").args(["-c", script]).current_dir(&folder).status().unwrap().success());
        database.start().await;
        database.dsn("a")
    };
    servers[0].client().put("key", "kept").await.unwrap();
    while_down("cp -a data backup").await;
    servers[0].client().put("key", "lost").await.unwrap();
    // The first sees the log shrink. The second sleeps until it has grown again, and the third until it is compacted.
    for sleeper in &servers[1..] {
        sleeper.client().get("key").await.unwrap();
        sleeper.process.signal(Signal::SIGSTOP);
    }
    let dsn = while_down("rm -r data && mv backup data").await;
    assert!(!servers[0].process.ended().await.success());
    let fresh = Server::start(&dsn).await;
    for key in ["other", "key", "key", "key"] {
        fresh.client().put(key, "new").await.unwrap();
    }
    servers[1].process.signal(Signal::SIGCONT);
    assert!(!servers[1].process.ended().await.success());
    fresh.client().compact(6).await.unwrap();
    servers[2].process.signal(Signal::SIGCONT);
    assert!(!servers[2].process.ended().await.success());
    for server in &servers {
        assert!(server.process.log().contains("went back in time: this server had seen revision 3"));
    }
}
on_each!(a_database_that_went_back_in_time_is_named: postgres = Postgres, mariadb = MariaDb);

async fn a_server_that_slept_through_a_compaction_catches_up(kind: Kind) {
    let database = Database::create(kind).await;
    let (awake, sleeper) = (Server::start(&database.dsn("a")).await, Server::start(&database.dsn("a")).await);
    let (writer, reader) = (awake.client(), sleeper.client());
    let mut watch = reader.watch_all(0).await.unwrap();
    sleeper.process.signal(Signal::SIGSTOP);
    for count in 0..10 {
        writer.put("key", count.to_string()).await.unwrap();
    }
    writer.compact(10).await.unwrap();
    sleeper.process.signal(Signal::SIGCONT);

    assert_eq!(reader.get("key").await.unwrap().kvs[0].value, "9");
    let overtaken = watch.message().await.unwrap().unwrap();
    assert_eq!((overtaken.canceled, overtaken.compact_revision), (true, 10));
    assert_eq!(reader.put("key", "again").await.unwrap(), 12);
}
on_each!(a_server_that_slept_through_a_compaction_catches_up: postgres = Postgres, mariadb = MariaDb);

async fn a_lease_expires_once_even_if_its_server_has_died(kind: Kind) {
    let database = Database::create(kind).await;
    let (granter, others) = (
        Server::start(&database.dsn("a")).await,
        [Server::start(&database.dsn("a")).await, Server::start(&database.dsn("a")).await],
    );
    let lease: pb::LeaseGrantResponse =
        granter.client().call("Lease/LeaseGrant", pb::LeaseGrantRequest { id: 0, ttl: 5 }).await.unwrap();
    let put = pb::PutRequest { key: "key".into(), lease: lease.id, ..Default::default() };
    granter.client().call::<_, pb::PutResponse>("KV/Put", put).await.unwrap();
    drop(granter);
    for client in others.iter().map(Server::client) {
        let gone =
            eventually("the expiry", async || client.get("key").await.ok().filter(|found| found.kvs.is_empty())).await;
        assert_eq!(gone.header.unwrap().revision, 3);
    }
}
on_each!(a_lease_expires_once_even_if_its_server_has_died: postgres = Postgres, mariadb = MariaDb);

async fn a_wrong_password_is_refused_at_once_and_never_shown(kind: Kind) {
    let database = Database::create(kind).await;
    let mut server = Server::launch(&database.dsn("a").replace(PASSWORD, "opensesame"), own_address(12379), "--debug");
    assert!(!server.process.ended().await.success());
    let log = server.process.log();
    assert!(log.contains("error: cannot connect to") && log.contains(&database.address.to_string()), "{log}");
    assert!(!log.contains("opensesame") && !log.contains("waiting"), "{log}");
}
on_each!(a_wrong_password_is_refused_at_once_and_never_shown: postgres = Postgres, mariadb = MariaDb);
