//! The real programs. Each listens on a loopback address of its own, and dies with its test.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use tempfile::TempDir;

use crate::client::Client;
use crate::eventually;

pub const PASSWORD: &str = "hunter2";
const NOBODY: u32 = 65534;

/// No other test, in this process or another, has it.
pub fn own_address(port: u16) -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [_, _, high, low] = std::process::id().to_be_bytes();
    (Ipv4Addr::new(127, high.max(1), low, NEXT.fetch_add(1, Ordering::Relaxed)), port).into()
}

pub fn from_environment(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("{name} is not set. Run scripts/test-datastore.")).into()
}

pub struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
    /// PostgreSQL's own children outlive a SIGKILL.
    abort: Signal,
}

impl Process {
    /// The test's own thread must call this: the program dies when that thread ends.
    pub fn start(program: &Path, args: &[String], as_nobody: bool, abort: Signal) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command = Command::new("setpriv");
        if as_nobody && Uid::effective().is_root() {
            command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()]);
        }
        command.args(["--pdeathsig", abort.as_str()]).arg(program).args(args).current_dir("/").stdin(Stdio::null());
        let output = || File::options().append(true).open(log.path()).unwrap();
        Self { child: command.stdout(output()).stderr(output()).spawn().unwrap(), log, abort }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    fn read_number(&self, file: &str, label: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap();
        text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok()).unwrap()
    }

    /// What the program has sent towards a disk.
    pub fn bytes_written(&self) -> u64 {
        self.read_number("io", "write_bytes:")
    }

    /// `label` is one of those in `smaps_rollup`.
    pub fn memory_kib(&self, label: &str) -> u64 {
        self.read_number("smaps_rollup", label)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    pub async fn ended(&mut self) -> ExitStatus {
        eventually("a program to end", || std::future::ready(self.child.try_wait().unwrap())).await
    }

    pub async fn wait_for_log(&mut self, text: &str) {
        eventually(text, || {
            let (ended, found) = (self.child.try_wait().unwrap(), self.log().contains(text));
            assert!(found || ended.is_none(), "the program ended before it said `{text}`");
            std::future::ready(found.then_some(()))
        })
        .await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(self.abort);
            let _ = self.child.wait();
        }
        if thread::panicking() {
            let log = self.log();
            log.lines().skip(log.lines().count().saturating_sub(50)).for_each(|line| eprintln!("| {line:.300}"));
        }
    }
}

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// For a cluster of one member.
pub fn etcd_args(folder: &Path, address: SocketAddr) -> Vec<String> {
    let (dir, peer) = (folder.display(), format!("http://{}:12380", address.ip()));
    words(&format!(
        "--data-dir {dir} --listen-client-urls http://{address} --advertise-client-urls http://{address} \
         --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    ))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sqlite,
    Postgres,
    MariaDb,
}

/// A MariaDB that starts deletes the temporary tables that it finds, so no two may share a folder for them.
fn mariadb_flags(dir: &impl std::fmt::Display) -> String {
    format!("--no-defaults --datadir={dir}/data --tmpdir={dir} --skip-name-resolve --innodb-log-file-size=16M")
}

pub struct Database {
    pub kind: Kind,
    pub address: SocketAddr,
    server: Option<Process>,
    pub folder: TempDir,
}

impl Database {
    pub async fn create(kind: Kind) -> Self {
        let folder = tempfile::tempdir().unwrap();
        if Uid::effective().is_root() {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let dir = folder.path().display();
        fs::write(folder.path().join("password"), PASSWORD).unwrap();
        let user =
            format!("CREATE USER IF NOT EXISTS coracle IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO coracle;\n");
        fs::write(folder.path().join("user.sql"), user).unwrap();
        let setup = match kind {
            Kind::Sqlite => None,
            Kind::Postgres => Some((
                from_environment("CORACLE_TEST_POSTGRES").join("initdb"),
                format!("-D {dir}/data -U coracle --pwfile {dir}/password -A scram-sha-256 --no-sync --no-locale"),
            )),
            Kind::MariaDb => Some(("mariadb-install-db".into(), format!("{} --skip-test-db", mariadb_flags(&dir)))),
        };
        if let Some((program, args)) = setup {
            let mut setup = Process::start(&program, &words(&args), true, Signal::SIGKILL);
            assert!(setup.ended().await.success(), "{} failed", program.display());
        }
        let mut database = Self { kind, address: own_address(15432), server: None, folder };
        database.start().await;
        database
    }

    pub async fn start(&mut self) {
        let (dir, ip, port) = (self.folder.path().display(), self.address.ip(), self.address.port());
        let (program, args, abort, ready) = match self.kind {
            Kind::Sqlite => return,
            Kind::Postgres => (
                from_environment("CORACLE_TEST_POSTGRES").join("postgres"),
                format!("-D {dir}/data -h {ip} -p {port} -k {dir}"),
                Signal::SIGQUIT,
                "ready to accept connections",
            ),
            Kind::MariaDb => (
                "mariadbd".into(),
                format!(
                    "{} --bind-address={ip} --port={port} --socket={dir}/socket --init-file={dir}/user.sql \
                     --max-connect-errors=1000000",
                    mariadb_flags(&dir)
                ),
                Signal::SIGKILL,
                "ready for connections",
            ),
        };
        self.server.insert(Process::start(&program, &words(&args), true, abort)).wait_for_log(ready).await;
    }

    pub fn run_mariadb(&self, sql: &str) {
        let mut client = Command::new("mariadb");
        client.args(["--no-defaults", "--skip-ssl", "-u", "coracle", "-h", &self.address.ip().to_string()]);
        client.args(["-P", &self.address.port().to_string(), "-e", sql]).env("MYSQL_PWD", PASSWORD);
        assert!(client.status().unwrap().success(), "{sql} failed");
    }

    /// Without a clean shutdown.
    pub fn crash(&mut self) {
        self.server = None;
    }

    pub fn dsn(&self, name: &str) -> String {
        self.dsn_at(self.address, name)
    }

    pub fn dsn_at(&self, address: SocketAddr, name: &str) -> String {
        match self.kind {
            Kind::Sqlite => format!("sqlite://{}/{name}.db", self.folder.path().display()),
            Kind::Postgres => format!("postgres://coracle:{PASSWORD}@{address}/{name}"),
            Kind::MariaDb => format!("mysql://coracle:{PASSWORD}@tcp({address})/{name}"),
        }
    }
}

/// `coracle datastore`, or etcd.
pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    _folder: Option<TempDir>,
}

impl Server {
    pub fn of(process: Process, address: SocketAddr) -> Self {
        Self { process, address, _folder: None }
    }

    pub fn launch(dsn: &str, address: SocketAddr, flags: &str) -> Self {
        let args = words(&format!("datastore --endpoint {dsn} --listen-address {address} {flags}"));
        Self::of(Process::start(&from_environment("CORACLE_TEST_BINARY"), &args, false, Signal::SIGKILL), address)
    }

    pub async fn ready(mut self) -> Self {
        self.process.wait_for_log("serving").await;
        self
    }

    pub async fn start(dsn: &str) -> Self {
        Self::launch(dsn, own_address(12379), "").ready().await
    }

    pub async fn restart(self, dsn: &str) -> Self {
        let address = self.address;
        drop(self);
        Self::launch(dsn, address, "").ready().await
    }

    pub async fn etcd() -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), own_address(12379));
        let args = [etcd_args(folder.path(), address), words("--unsafe-no-fsync")].concat();
        let mut process = Process::start(&from_environment("CORACLE_TEST_ETCD"), &args, false, Signal::SIGKILL);
        process.wait_for_log("serving client traffic").await;
        Self { process, address, _folder: Some(folder) }
    }

    pub fn client(&self) -> Client {
        Client::new(self.address)
    }
}
