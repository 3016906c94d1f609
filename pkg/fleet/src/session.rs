//! The workstation's end of the connection to one host.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::UP_DIR;
use coracle_workflow::{Cause, step};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::HOST_COMMAND;
use crate::binaries::Binaries;
use crate::protocol::{self, FORMAT, HEARTBEAT, Hello, Request};
use crate::ssh::{self, Route};

const PROGRAMS: [&str; 2] = ["/usr/local/bin/coracle", "/opt/bin/coracle"];
const MAX_SAID_BYTES: u64 = 16 << 10;
/// What a login shell may print before our first line.
const MAX_NOISE_LINES: usize = 200;
const ENDING: Duration = Duration::from_secs(10);

/// A host's words go to a terminal.
pub fn harmless(text: &str) -> String {
    text.trim().replace(|c: char| c.is_control() && c != '\n', " ")
}

/// Keeps the start, and reads on so that the writer is never held up.
async fn gather(mut from: impl AsyncRead + Unpin) -> String {
    let mut start = Vec::new();
    let _ = (&mut from).take(MAX_SAID_BYTES).read_to_end(&mut start).await;
    let _ = tokio::io::copy(&mut from, &mut tokio::io::sink()).await;
    String::from_utf8_lossy(&start).into_owned()
}

struct Pipe {
    child: Child,
    output: BufReader<ChildStdout>,
    said: AbortOnDropHandle<String>,
}

impl Pipe {
    fn spawn(mut command: Command) -> Result<(Self, ChildStdin), Cause> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.map_err(|error| format!("cannot run ssh ({error}); install OpenSSH's client"))?;
        let ends = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((input, output), errors) = ends.expect("all three are piped");
        Ok((
            Self { child, output: BufReader::new(output), said: AbortOnDropHandle::new(tokio::spawn(gather(errors))) },
            input,
        ))
    }

    /// The first line that `parse` takes.
    async fn find<T>(&mut self, parse: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        for _ in 0..MAX_NOISE_LINES {
            if let Some(found) = parse(&protocol::read_line(&mut self.output).await.ok()??) {
                return Some(found);
            }
        }
        None
    }

    async fn failure(self) -> Cause {
        let said = timeout(ENDING, self.said).await.ok().and_then(Result::ok).filter(|said| !said.trim().is_empty());
        said.map_or("the connection has ended".into(), |said| harmless(&ssh::explain(&said)).into())
    }
}

/// What a host tells without a binary of ours.
pub struct Probe {
    route: Route,
    uses_sudo: bool,
    pub architecture: &'static str,
    /// `up` has been at work on it.
    pub is_begun: bool,
    program: Option<&'static str>,
}

impl Probe {
    pub async fn run(route: Route) -> Result<Self, Cause> {
        let paths = format!("{UP_DIR} {}", PROGRAMS.join(" "));
        let (mut pipe, _) = Pipe::spawn(route.command(
            &format!(
                "s=; test $(id -u) = 0 || s=\"sudo -n\"; $s sh -c true || exit; \
                 echo; echo coracle $(id -u) $(uname -sm) $($s ls -d {paths} 2>/dev/null)"
            ),
            false,
        ))?;
        let Some(line) =
            pipe.find(|line| Some(harmless(&String::from_utf8_lossy(line.strip_prefix(b"coracle ")?)))).await
        else {
            return Err(pipe.failure().await);
        };
        let words = Vec::from_iter(line.split(' '));
        let architecture = match words.get(1..3) {
            Some(["Linux", "x86_64"]) => "amd64",
            Some(["Linux", "aarch64" | "arm64"]) => "arm64",
            other => {
                return Err(
                    format!("it is {}; use 64-bit Linux on x86 or Arm", other.unwrap_or_default().join(" ")).into()
                );
            }
        };
        let is_begun = words.contains(&UP_DIR);
        let program = PROGRAMS.into_iter().find(|program| is_begun && words.contains(program));
        Ok(Self { route, uses_sudo: words[0] != "0", architecture, is_begun, program })
    }

    /// Runs the host's own binary, or else a copy of ours that goes when the session ends.
    pub async fn open(self, binaries: &Binaries<'_>) -> Result<Session, Cause> {
        let upload = if self.program.is_some() { None } else { Some(binaries.ensure(self.architecture).await?) };
        let script = match (self.program, upload) {
            (_, Some(binary)) => format!(
                "find /var/lib -maxdepth 1 -name \"coracle-up.*\" -mmin +1440 -exec rm -f {{}} +; \
                 f=$(mktemp /var/lib/coracle-up.XXXXXX) && trap \"rm -f $f\" EXIT && trap exit HUP PIPE TERM && \
                 head -c {0} >$f && test $(wc -c <$f) -eq {0} && chmod 700 $f && $f {HOST_COMMAND}",
                binary.bytes
            ),
            (program, None) => format!("exec {} {HOST_COMMAND}", program.unwrap_or_default()),
        };
        let (mut pipe, mut input) = Pipe::spawn(self.route.command(&script, self.uses_sudo))?;
        if let Some(binary) = upload
            && step("uploading Coracle", send_file(&binary.path, &mut input)).await.is_err()
        {
            return Err(pipe.failure().await);
        }
        let Some(Hello { coracle_format }) = pipe.find(|line| serde_json::from_slice(line).ok()).await else {
            return Err(pipe.failure().await);
        };
        if coracle_format != FORMAT {
            return Err("it has a newer release of Coracle; run that one here".into());
        }
        let input = Arc::new(Mutex::new(input));
        let heartbeat = AbortOnDropHandle::new(tokio::spawn(beat(input.clone())));
        Ok(Session {
            architecture: self.architecture,
            pipe: Mutex::new(Some(pipe)),
            input,
            heartbeat,
            _route: self.route,
        })
    }
}

async fn send_file(path: &Path, to: &mut ChildStdin) -> std::io::Result<()> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 20, tokio::fs::File::open(path).await?), to).await.map(drop)
}

async fn beat(input: Arc<Mutex<ChildStdin>>) {
    while input.lock().await.write_all(b"\n").await.is_ok() {
        sleep(HEARTBEAT).await;
    }
}

pub struct Session {
    pub architecture: &'static str,
    /// A call takes it, so one that is cut short leaves no answer for the next to mistake.
    pipe: Mutex<Option<Pipe>>,
    input: Arc<Mutex<ChildStdin>>,
    heartbeat: AbortOnDropHandle<()>,
    _route: Route,
}

impl Session {
    /// Calls take turns. Cancelling one ends the session.
    pub async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Cause> {
        self.call_with(request, None).await
    }

    pub async fn call_with<T: DeserializeOwned>(&self, request: Request, file: Option<&Path>) -> Result<T, Cause> {
        let mut place = self.pipe.lock().await;
        let mut pipe = place.take().ok_or("the connection has ended")?;
        let exchange = async {
            let mut input = self.input.lock().await;
            input.write_all(&protocol::render_line(&request)).await.ok()?;
            if let Some(file) = file {
                send_file(file, &mut input).await.ok()?;
            }
            drop(input);
            protocol::read_line(&mut pipe.output).await.ok()?
        };
        let Some(answer) = exchange.await else { return Err(pipe.failure().await) };
        *place = Some(pipe);
        let answer: Result<T, String> = serde_json::from_slice(&answer).map_err(|_| "its answer cannot be read")?;
        Ok(answer.map_err(|error| harmless(&error))?)
    }

    /// Returns once the host has given up its lock and its copy of the binary.
    pub async fn close(self) {
        drop((self.heartbeat, self.input));
        if let Some(mut pipe) = self.pipe.into_inner() {
            let _ = timeout(ENDING, pipe.child.wait()).await;
        }
    }
}
