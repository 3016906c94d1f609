//! `control.sock`, in the server's or the agent's private folder. It works from any namespace that sees the data dir.
//!
//! In format 1 the caller sends a word and closes its side, and gets an [`Instance`]. Releases ask each other.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coracle_bundle::Release;
use coracle_config::Layout;
use coracle_host::files::{self, At, FileError};
use coracle_host::process::Process;
use coracle_supervisor::{Component, Roster};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const FORMAT: u32 = 1;
const NAME: &str = "control.sock";
const RESTART: &str = "restart";
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Server,
    Agent,
}

impl Role {
    /// Its subcommand.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Agent => "agent",
        }
    }
}

/// A running server or agent.
#[derive(Serialize, Deserialize)]
pub struct Instance {
    format: u32,
    pub role: Role,
    pub release: Release,
    /// The file that it is started from.
    pub program: PathBuf,
    pub process: Option<Process>,
    /// Differs for each start, also within one process.
    pub started: std::time::SystemTime,
    pub is_ready: bool,
    pub components: Vec<Component>,
}

/// A socket's path has at most 107 bytes, and the data dir's may have more.
fn short_path(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd()).into()
}

impl Instance {
    /// The one that runs from this data dir.
    pub async fn find(layout: &Layout) -> Option<Self> {
        Self::ask(layout, "status").await
    }

    /// Has it stop in order and start again from its file, in the same process. Gives it as it was.
    pub async fn restart(layout: &Layout) -> Option<Self> {
        Self::ask(layout, RESTART).await
    }

    async fn ask(layout: &Layout, word: &str) -> Option<Self> {
        for dir in [layout.server(), layout.agent()].iter().filter_map(|dir| File::open(dir).ok()) {
            let Ok(mut stream) = UnixStream::connect(short_path(&dir)).await else { continue };
            let mut answer = Vec::new();
            let exchange = async {
                stream.write_all(word.as_bytes()).await?;
                stream.shutdown().await?;
                stream.take(MAX_BYTES).read_to_end(&mut answer).await
            };
            timeout(DEADLINE, exchange).await.ok()?.ok()?;
            return serde_json::from_slice(&answer).ok();
        }
        None
    }
}

/// This process's end.
pub struct Control {
    role: Role,
    program: PathBuf,
    started: std::time::SystemTime,
    is_ready: AtomicBool,
    pub roster: OnceLock<Roster>,
    /// A request to restart cancels it.
    pub stop: CancellationToken,
}

struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = files::ensure_absent(&self.0);
    }
}

impl Control {
    pub fn new(role: Role, program: PathBuf, stop: CancellationToken) -> Arc<Self> {
        Self {
            role,
            program,
            started: std::time::SystemTime::now(),
            is_ready: false.into(),
            roster: OnceLock::new(),
            stop,
        }
        .into()
    }

    pub fn set_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }

    /// `dir` must be private, and locked. The task serves one caller at a time, until it is dropped.
    pub fn bind(self: Arc<Self>, dir: &Path) -> Result<impl Future<Output = Infallible> + use<>, FileError> {
        let socket = Socket(dir.join(NAME));
        files::ensure_absent(&socket.0)?;
        let listener =
            File::open(dir).and_then(|dir| UnixListener::bind(short_path(&dir))).at("listen on", &socket.0)?;
        Ok(async move {
            let _socket = socket;
            loop {
                match listener.accept().await {
                    // A caller that has gone needs no answer.
                    Ok((stream, _)) => _ = timeout(DEADLINE / 10, self.answer(stream)).await,
                    Err(_) => sleep(DEADLINE / 100).await,
                }
            }
        })
    }

    async fn answer(&self, mut stream: UnixStream) -> std::io::Result<()> {
        let mut word = String::new();
        (&mut stream).take(MAX_BYTES).read_to_string(&mut word).await?;
        let instance = Instance {
            format: FORMAT,
            role: self.role,
            release: Release::own(),
            program: self.program.clone(),
            process: Process::find(std::process::id()),
            started: self.started,
            is_ready: self.is_ready.load(Ordering::Relaxed),
            components: self.roster.get().map(Roster::list).unwrap_or_default(),
        };
        stream.write_all(&serde_json::to_vec(&instance)?).await?;
        if word == RESTART {
            self.stop.cancel();
        }
        Ok(())
    }
}
