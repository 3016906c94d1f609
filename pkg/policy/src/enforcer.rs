//! A node's part: keeps the table true to the page, and answers the gate.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use coracle_api::Client;
use coracle_feed::Inbox;
use coracle_host::command;
use coracle_host::files::{self, Access, At, FileError};
use coracle_workflow::{Cause, Report};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::gate::{Arrival, MAX_BYTES, PATIENCE, Verdict};
use crate::model::{Policy, is_static};
use crate::render::{Names, render, render_removal};
use crate::{PAGE, POLICY, Page, basis};

/// Reloading a firewall often flushes every table, so ours is looked for now and then.
const RECHECK: Duration = Duration::from_secs(10);
/// How long a pod from a file waits for the API, which it must be able to do without.
const STATIC_PATIENCE: Duration = Duration::from_secs(3);
const PODS_AT_ONCE: usize = 32;

pub struct Enforcer {
    /// It may list NetworkPolicies.
    pub client: Client,
    /// `nft`, or why this node cannot enforce.
    pub nft: Result<PathBuf, &'static str>,
    /// Where the gate calls. Its folder is root's alone, and ends with the boot.
    pub socket: PathBuf,
    pub table: &'static str,
    pub bridge: &'static str,
    /// The user of the ingress's proxy.
    pub caller: u32,
}

struct Running {
    enforcer: Enforcer,
    page: watch::Sender<Option<Page>>,
    kernel: Mutex<Kernel>,
}

struct Kernel {
    admitted: BTreeMap<IpAddr, String>,
    /// The last script that was run, if it succeeded.
    applied: Option<String>,
}

impl Enforcer {
    /// The file that says which pod has passed the gate with each address.
    pub fn record_beside(socket: &std::path::Path) -> PathBuf {
        socket.with_file_name("pod-addresses.json")
    }

    fn record(&self) -> PathBuf {
        Self::record_beside(&self.socket)
    }

    /// Dropping the task leaves the table as it is.
    pub fn bind(self, inbox: Inbox) -> Result<impl Future<Output = Infallible> + use<>, FileError> {
        self.socket.parent().into_iter().try_for_each(|dir| files::ensure_dir(dir, 0o700))?;
        files::ensure_absent(&self.socket)?;
        let listener = UnixListener::bind(&self.socket).at("listen on", &self.socket)?;
        let admitted =
            files::load(&self.record())?.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let running = Running {
            enforcer: self,
            page: watch::Sender::new(None),
            kernel: Kernel { admitted, applied: None }.into(),
        };
        Ok(async move {
            let gate = join_all(Vec::from_iter((0..PODS_AT_ONCE).map(|_| running.serve(&listener))));
            tokio::join!(running.follow(inbox), gate).0
        })
    }
}

impl Running {
    async fn follow(&self, inbox: Inbox) -> Infallible {
        let (mut pages, mut patience, mut told) = (inbox.subscribe(&PAGE), Duration::MAX, None);
        loop {
            match timeout(patience, pages.next()).await {
                Ok(page) => _ = self.page.send_replace(Some(page)),
                Err(_) => self.notice_flush().await,
            }
            let error = self.apply().await.err().map(|error| Report(&*error).to_string());
            if error.is_some() && error != told {
                warn!(error, "cannot enforce NetworkPolicy");
            }
            let is_idle = error.is_none() && self.page.borrow().iter().all(|page| page.pods.is_empty());
            (patience, told) = (if is_idle { Duration::MAX } else { RECHECK }, error);
        }
    }

    async fn notice_flush(&self) {
        let Enforcer { nft: Ok(nft), table, .. } = &self.enforcer else { return };
        let mut kernel = self.kernel.lock().await;
        if kernel.applied.as_ref().is_some_and(|script| script.contains("chain"))
            && command::run(nft, &["list", "chain", "inet", table, "forward"], "").await.is_err()
        {
            kernel.applied = None;
        }
    }

    /// Before the first page, it leaves what an earlier process has set up.
    async fn apply(&self) -> Result<(), Cause> {
        let Enforcer { table, bridge, caller, ref nft, .. } = self.enforcer;
        let (mut kernel, names) = (self.kernel.lock().await, Names { table, bridge, caller });
        let Some(script) = self.page.borrow().as_ref().map(|page| render(page, &kernel.admitted, &names)) else {
            return Ok(());
        };
        let (nft, script) = match (nft, script) {
            (Ok(nft), script) => (nft, script.unwrap_or_else(|| render_removal(&names))),
            (Err(reason), Some(_)) => {
                return Err(format!("{reason}, or start the servers with --disable-network-policy").into());
            }
            (Err(_), None) => return Ok(()),
        };
        if kernel.applied.as_ref() != Some(&script) {
            kernel.applied = None;
            command::run(nft, &["-f", "-"], &script).await?;
            kernel.applied = Some(script);
        }
        Ok(())
    }

    async fn serve(&self, listener: &UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((line, _)) => self.answer(line).await,
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn answer(&self, mut line: UnixStream) {
        let judge = async {
            let mut json = Vec::new();
            (&mut line).take(MAX_BYTES).read_to_end(&mut json).await?;
            self.admit(serde_json::from_slice(&json)?).await
        };
        let outcome = timeout(PATIENCE, judge)
            .await
            .unwrap_or_else(|_| Err("no server has sent this pod's rules; check them".into()));
        let verdict: Verdict = outcome.map_err(|error| Report(&*error).to_string());
        // A plugin that has gone has failed its pod.
        let _ = line.write_all(serde_json::json!(verdict).to_string().as_bytes()).await;
    }

    async fn admit(&self, Arrival { namespace, uid, addresses }: Arrival) -> Result<(), Cause> {
        {
            let admitted = &mut self.kernel.lock().await.admitted;
            admitted.extend(addresses.into_iter().map(|address| (address, uid.clone())));
            files::ensure_file(&self.enforcer.record(), &serde_json::to_vec(admitted)?, Access::PRIVATE)?;
        }
        if is_static(&uid) {
            let _ = timeout(STATIC_PATIENCE, self.wait_for_rules(&namespace, &uid)).await;
        } else {
            self.wait_for_rules(&namespace, &uid).await?;
        }
        let is_isolated =
            |page: &Page| page.pods.get(&uid).is_some_and(|pod| pod.ingress.is_some() || pod.egress.is_some());
        // A failure that concerns other pods must not keep this one from starting.
        self.apply().await.or_else(|error| if self.page.borrow().iter().any(is_isolated) { Err(error) } else { Ok(()) })
    }

    /// The page may lag, so the API server says which policies there are.
    async fn wait_for_rules(&self, namespace: &str, uid: &str) -> Result<(), Cause> {
        let mut pages = self.page.subscribe();
        loop {
            let listed = POLICY.api(&self.enforcer.client, namespace).list(&Default::default()).await?;
            let policies = Vec::from_iter(listed.iter().filter_map(Policy::of));
            let wanted = basis(policies.iter());
            let is_covered = |page: &Option<Page>| {
                page.as_ref().and_then(|page| page.pods.get(uid)).is_some_and(|pod| pod.basis == wanted)
            };
            if policies.is_empty() || timeout(Duration::from_secs(2), pages.wait_for(is_covered)).await.is_ok() {
                return Ok(());
            }
        }
    }
}
