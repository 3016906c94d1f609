//! A node's part: runs the proxy while there is something to serve, and hands it each table.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_feed::{Inbox, Reporter};
use coracle_host::{files, ports};
use coracle_supervisor::{Program, Supervisor};
use coracle_workflow::{Cause, Report};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::table::Table;
use crate::{HTTP_PORT, HTTPS_PORT, STATE, TABLE};

/// The hidden subcommand that calls [`serve`](crate::serve).
pub const COMMAND: &str = "serve-ingress";
const NAME: &str = "ingress";
const RETRY: Duration = Duration::from_secs(2);
const SEND_DEADLINE: Duration = Duration::from_secs(30);

pub struct Keeper {
    pub node: String,
    pub supervisor: Arc<Supervisor>,
    /// Of the children that outlive us.
    pub records: PathBuf,
    /// A folder for the proxy's socket, which only root can enter.
    pub private: PathBuf,
}

impl Keeper {
    /// Dropping it leaves the proxy serving its last table.
    pub async fn run(self, inbox: Inbox, mut reporter: Reporter) -> Infallible {
        let (state, mut states) = watch::channel(None);
        // Apart, so that a slow API server holds up no table.
        let report = async {
            while states.changed().await.is_ok() {
                let state = states.borrow_and_update().clone();
                reporter.report(&STATE, state).await;
            }
        };
        let keep = async {
            let (mut tables, mut is_kept, mut told) = (inbox.subscribe(&TABLE), false, None);
            let mut table = tables.next().await;
            loop {
                let outcome = self.apply(&table, &mut is_kept).await.map_err(|error| Report(&*error).to_string());
                if let Some(error) = outcome.as_ref().err().filter(|error| told.as_ref() != Some(*error)) {
                    warn!(error, "cannot serve the Ingresses on this node");
                }
                told = outcome.as_ref().err().cloned();
                state.send_replace(
                    outcome.as_ref().map(|line| line.as_ref().map(drop)).map_err(String::clone).transpose(),
                );
                let trouble = async {
                    match outcome {
                        // The proxy says nothing more, so this ends when it does.
                        Ok(Some(mut line)) => _ = line.read_u8().await,
                        Ok(None) => std::future::pending().await,
                        Err(_) => sleep(RETRY).await,
                    }
                };
                tokio::select! {
                    next = tables.next() => table = next,
                    () = trouble => {}
                }
            }
        };
        tokio::join!(keep, report).0
    }

    /// Gives a connection to a proxy that has taken the table, or `None` if this node is not to serve.
    async fn apply(&self, table: &Table, is_kept: &mut bool) -> Result<Option<UnixStream>, Cause> {
        if !table.nodes.contains_key(&self.node) {
            *is_kept = false;
            self.supervisor.retire(NAME, &self.records).await?;
            return Ok(None);
        }
        if !*is_kept {
            self.start().await?;
            *is_kept = true;
        }
        let send = async {
            let (mut line, json) = (UnixStream::connect(self.socket()).await?, serde_json::to_vec(table)?);
            line.write_u32(json.len().try_into()?).await?;
            line.write_all(&json).await?;
            line.read_u8().await?;
            Ok::<_, Cause>(line)
        };
        let sent = timeout(SEND_DEADLINE, send).await.map_err(Cause::from).flatten();
        Ok(Some(sent.map_err(|error| format!("the proxy does not answer ({error}); see logs/{NAME}.log"))?))
    }

    fn socket(&self) -> PathBuf {
        self.private.join("ingress.sock")
    }

    async fn start(&self) -> Result<(), Cause> {
        if !coracle_supervisor::is_running(&self.records, NAME) {
            for port in [HTTP_PORT, HTTPS_PORT] {
                ports::check_free((Ipv4Addr::UNSPECIFIED, port).into(), "the ingress", "add --disable traefik")?;
            }
        }
        files::ensure_dir(&self.private, 0o700)?;
        let args = vec![COMMAND.to_owned(), self.socket().to_string_lossy().into_owned(), self.node.clone()];
        let program = Program::own_lasting(NAME, args, &self.node, self.records.clone())?;
        let probe = || async { UnixStream::connect(self.socket()).await.map(drop).map_err(|error| error.to_string()) };
        if let Err(error) = self.supervisor.start(program, probe).await {
            self.supervisor.retire(NAME, &self.records).await?;
            return Err(error.into());
        }
        Ok(())
    }
}
