//! Tells the other servers on a PostgreSQL database of a commit, so that they need not wait for their next poll.
//!
//! A hint is only a hint. It is sent outside the commit, because a commit that notifies takes a lock on the whole
//! database server.

use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, ConnectOptions};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::Target;
use super::connection::within;
use crate::record::Seq;

const CHANNEL: &str = "coracle";
/// Commits that come faster than this share a hint.
const SPACING: Duration = Duration::from_millis(2);
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that has been silent for this long is tried, since one that was dropped on the way stays silent.
const SILENCE: Duration = Duration::from_secs(30);
const RECONNECT: Duration = Duration::from_secs(1);

pub(super) struct Hints {
    outgoing: watch::Sender<Seq>,
    incoming: watch::Receiver<Seq>,
    _tasks: JoinSet<()>,
}

impl Hints {
    /// `None` for a database that has no notifications.
    pub fn start(target: &Target, seq: Seq) -> Option<Self> {
        let Target::Postgres(options) = target else { return None };
        let ((outgoing, mut to_send), (heard, incoming)) = (watch::channel(seq), watch::channel(seq));
        let (sending, listening) =
            (options.clone().disable_statement_logging(), options.clone().disable_statement_logging());
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Err(error) = send(&sending, &mut to_send).await {
                debug!(%error, "cannot send hints");
                sleep(RECONNECT).await;
            }
        });
        tasks.spawn(async move {
            while let Err(error) = listen(&listening, &heard).await {
                debug!(%error, "cannot listen for hints");
                sleep(RECONNECT).await;
            }
        });
        Some(Self { outgoing, incoming, _tasks: tasks })
    }

    pub fn announce(&self, seq: Seq) {
        self.outgoing.send_replace(seq);
    }

    /// Waits for a new hint of a position after `seq`. Each hint counts once, so a false one costs one poll.
    pub async fn beyond(&mut self, seq: Seq) {
        while self.incoming.changed().await.is_ok() {
            if *self.incoming.borrow_and_update() > seq {
                return;
            }
        }
        std::future::pending().await
    }
}

async fn send(options: &PgConnectOptions, seqs: &mut watch::Receiver<Seq>) -> sqlx::Result<()> {
    let mut connection = within(SEND_TIMEOUT, options.connect()).await?;
    while seqs.changed().await.is_ok() {
        let sql = format!("SET LOCAL synchronous_commit = off; NOTIFY {CHANNEL}, '{}'", *seqs.borrow_and_update());
        within(SEND_TIMEOUT, sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection)).await?;
        sleep(SPACING).await;
    }
    Ok(())
}

async fn listen(options: &PgConnectOptions, heard: &watch::Sender<Seq>) -> sqlx::Result<()> {
    let pool =
        PgPoolOptions::new().max_connections(1).acquire_timeout(SEND_TIMEOUT).max_lifetime(None).idle_timeout(None);
    let mut listener = PgListener::connect_with(&pool.connect_lazy_with(options.clone())).await?;
    listener.listen(CHANNEL).await?;
    loop {
        match timeout(SILENCE, listener.recv()).await {
            Ok(hint) => hint?.payload().parse().into_iter().for_each(|seq| _ = heard.send_replace(seq)),
            Err(_) => _ = within(SEND_TIMEOUT, sqlx::raw_sql("SELECT 1").execute(&mut listener)).await?,
        }
    }
}
