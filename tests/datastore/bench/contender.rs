//! The programs that are compared.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use coracle_datastore_tests::client::Client;
use coracle_datastore_tests::eventually;
use coracle_datastore_tests::programs::{Database, Kind, Process, Server, etcd_args, own_address, words};
use nix::sys::signal::Signal;

/// kine's own defaults, apart from the last one's value.
const KINE_SQLITE: &str =
    "?_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate&_stmt_cache_size=20&cache=shared&_synchronous=";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Coracle,
    Etcd,
    /// Syncs each commit, as the other two do.
    Kine,
    /// kine's default on SQLite, at which a power cut loses acknowledged writes.
    KineUnsynced,
}

impl Contender {
    pub const ALL: [Self; 4] = [Self::Coracle, Self::Etcd, Self::Kine, Self::KineUnsynced];
}

pub struct Field {
    pub etcd: PathBuf,
    pub kine: Option<PathBuf>,
}

impl Field {
    /// Those of `wanted` whose program was given.
    pub fn present(&self, wanted: &[Contender]) -> Vec<Contender> {
        let is_present = |who: &Contender| matches!(who, Contender::Coracle | Contender::Etcd) || self.kine.is_some();
        wanted.iter().copied().filter(is_present).collect()
    }

    /// Starts a server on its own part of `database`, and gives the time until it answered a read.
    pub async fn start(&self, who: Contender, database: &Database) -> (Server, Duration) {
        let (name, address, began) = (format!("{who:?}").to_lowercase(), own_address(12379), Instant::now());
        let dsn = database.dsn(&name) + if database.kind == Kind::Postgres { "?sslmode=disable" } else { "" };
        let peer =
            |program, args: &[String]| Server::of(Process::start(program, args, false, Signal::SIGKILL), address);
        let kine = |synchronous| {
            let tuning =
                if database.kind == Kind::Sqlite { [KINE_SQLITE, synchronous].concat() } else { String::new() };
            let args = format!("--endpoint {dsn}{tuning} --listen-address {address} --metrics-bind-address 0");
            peer(self.kine.as_ref().unwrap(), &words(&args))
        };
        let mut server = match who {
            Contender::Coracle => Server::launch(&dsn, address, ""),
            Contender::Etcd => peer(&self.etcd, &etcd_args(&database.folder.path().join(name), address)),
            Contender::Kine => kine("FULL"),
            Contender::KineUnsynced => kine("NORMAL"),
        };
        let first_answer = eventually("a first answer", async || Client::new(address).get("/registry/none").await.ok());
        tokio::select! {
            _ = first_answer => {}
            status = server.process.ended() => panic!("{who:?} ended with {status}"),
        }
        (server, began.elapsed())
    }
}
