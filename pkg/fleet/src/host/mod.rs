//! The host's end of a session. It runs as root, reads requests from standard input, and ends when that does.

mod cluster;
mod configure;
mod holdings;
mod inspect;
mod lock;
mod service;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use coracle_admin::upgrade::{self, fetch};
use coracle_bundle::Release;
use coracle_config::SnapshotSettings;
use coracle_workflow::{Cause, Report};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Stdin};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::holdings::Holdings;
use self::inspect::Inspector;
use self::lock::Lock;
use crate::protocol::{self, FORMAT, Hello, Request};

/// sshd may never learn that a workstation has vanished, and its lock must not outlast it.
const SILENCE: Duration = Duration::from_secs(120);

/// A request, and the file that came with it.
type Message = (Result<Request, serde_json::Error>, Option<NamedTempFile>);

/// A request that is under way when the workstation goes is dropped, which each of them allows for.
pub async fn serve_host() -> Result<(), Cause> {
    let (sender, mut requests) = mpsc::channel::<Message>(1);
    let mut host =
        Host { own: std::env::current_exe()?, inspector: Inspector::default(), lock: None, is_outdated: false };
    let answer = async {
        let mut output = tokio::io::stdout();
        // A login shell may have left a line unfinished.
        let mut line = [b"\n".into(), protocol::render_line(&Hello { coracle_format: FORMAT })].concat();
        loop {
            output.write_all(&line).await?;
            output.flush().await?;
            let Some((request, file)) = requests.recv().await else { return Ok(()) };
            let outcome = match request {
                Ok(request) => Box::pin(host.answer(request, file)).await.map_err(|error| Report(&*error).to_string()),
                Err(_) => Err(format!("its release, {}, does not know this request", Release::own())),
            };
            line = protocol::render_line(&outcome);
        }
    };
    tokio::select! {
        ended = listen(sender) => ended,
        ended = answer => ended,
    }
}

async fn listen(requests: mpsc::Sender<Message>) -> Result<(), Cause> {
    let mut input = BufReader::with_capacity(1 << 20, tokio::io::stdin());
    loop {
        // A long line on a slow link is no silence, so only its start is timed.
        timeout(SILENCE, tokio::io::AsyncBufReadExt::fill_buf(&mut input)).await??;
        let Some(line) = timeout(SILENCE * 10, protocol::read_line(&mut input)).await?? else { return Ok(()) };
        if !line.is_empty() {
            let request = serde_json::from_slice(&line);
            let file = if let Ok(Request::Upgrade { bytes, .. }) = request {
                Some(receive(&mut input, bytes).await?)
            } else {
                None
            };
            requests.send((request, file)).await.map_err(|_| "the session has ended")?;
        }
    }
}

async fn receive(input: &mut BufReader<Stdin>, bytes: u64) -> Result<NamedTempFile, Cause> {
    let mut file = tempfile::Builder::new().prefix("coracle-up.").tempfile_in("/var/lib")?;
    let (mut input, mut buffer) = (input.take(bytes), vec![0; 1 << 20]);
    while input.limit() > 0 {
        match timeout(SILENCE, input.read(&mut buffer)).await?? {
            0 => return Err("the binary was cut short".into()),
            count => io::Write::write_all(&mut file, &buffer[..count])
                .map_err(|error| format!("cannot write to /var/lib: {error}"))?,
        }
    }
    Ok(file)
}

struct Host {
    /// The file that this process was started from.
    own: PathBuf,
    inspector: Inspector,
    lock: Option<Lock>,
    /// The installed binary has been upgraded, and knows settings that this process does not.
    is_outdated: bool,
}

impl Host {
    async fn answer(&mut self, request: Request, file: Option<NamedTempFile>) -> Result<Value, Cause> {
        let held = Holdings::load(&self.own)?;
        let only_reads = matches!(
            request,
            Request::Lock { .. } | Request::Inspect | Request::Preflight { .. } | Request::Members | Request::View
        );
        if !only_reads && self.lock.is_none() {
            return Err("this run does not hold the host's lock".into());
        }
        Ok(match request {
            Request::Lock { holder } => json!(Lock::take(&holder).await?.map(|lock| self.lock = Some(lock)).err()),
            Request::Inspect => json!(self.inspector.report(&held).await?),
            Request::Preflight { is_server, settings, ip } => {
                json!(inspect::preflight(is_server, &settings, ip).await?)
            }
            Request::Configure(setup) => json!(configure::configure(held, setup, !self.is_outdated).await?),
            Request::Resume => json!(service::restart(&held).await?),
            Request::Halt => json!(service::stop(&held).await?),
            Request::Write(changes) => json!(held.write(&changes)?),
            Request::Upgrade { digest, release, seconds, .. } => {
                self.is_outdated = true;
                json!(install_upgrade(&held, file.ok_or("no binary came")?, &digest, release, seconds).await?)
            }
            Request::Wipe { purge } => json!(configure::wipe(&held, purge).await?),
            Request::Members => json!(cluster::members(&held.layout).await?),
            Request::View => json!(cluster::view(&held.layout).await?),
            Request::Token { is_for_server: true } => json!(holdings::load_text(&held.layout.token())?.trim()),
            Request::Token { is_for_server: false } => json!(holdings::load_text(&held.layout.agent_token())?.trim()),
            Request::Kubeconfig => json!(holdings::load_text(&held.kubeconfig()?)?),
            Request::Dismiss { node } => json!(cluster::dismiss(&held.layout, &node).await?),
            Request::Enrol { node, entry } => json!(cluster::enrol(&held.layout, &node, Some(&entry)).await?),
            Request::Drain { node, how } => json!(cluster::drain(&held, &node, how).await?),
            Request::Uncordon { node } => json!(cluster::uncordon(&held.layout, &node).await?),
            Request::Mark { node, before, entry, is_server } => {
                json!(cluster::mark(&held.layout, &node, &before, &entry, is_server).await?)
            }
            Request::Forget { node } => json!(cluster::forget(&held.layout, &node).await?),
        })
    }
}

async fn install_upgrade(
    held: &Holdings,
    file: NamedTempFile,
    digest: &str,
    release: Release,
    seconds: u64,
) -> Result<(), Cause> {
    let path = file.into_temp_path();
    std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let found = fetch::release_of(&path).await?;
    if found != release {
        return Err(format!("the binary for it is {found}, not {release}; correct --from").into());
    }
    let request =
        upgrade::Request { from: &path.to_string_lossy(), checksum: Some(digest), limit: Duration::from_secs(seconds) };
    upgrade::run(&held.layout, &SnapshotSettings::load(&held.given, &held.environment)?, request).await.map(drop)
}
