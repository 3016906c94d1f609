//! What a member needs while it runs: compaction, defragmentation, and an eye on its own health.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use crate::member::BULK_TIMEOUT;
use crate::{Error, Managed, Member, Record, membership};

/// Through this key kube-apiserver learns of compactions.
pub const COMPACT_KEY: &str = "compact_rev_key";
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
const CHORE_INTERVAL: Duration = Duration::from_secs(10);
/// A learner that has been silent for this long is given up, since it keeps others from joining.
const LEARNER_PATIENCE: Duration = Duration::from_secs(300);
/// Less than this is not worth the pause that defragmenting takes.
const WASTE_BYTES: i64 = 64 << 20;

fn is_worth_defragmenting(size: i64, used: i64, is_full: bool) -> bool {
    if is_full { size - used > size / 20 } else { size - used > WASTE_BYTES.max(used) }
}

impl Managed {
    /// Runs until it is dropped, or the member turns out to have been removed. `is_well` says whether it has a leader.
    pub async fn keep(self, compaction_interval: Duration, is_well: Arc<AtomicBool>) -> Result<Infallible, Error> {
        tokio::select! {
            failed = self.watch_health(&is_well) => failed,
            removed = self.watch_for_removal(&is_well) => removed,
            never = self.do_chores() => Ok(never),
            never = compact_in_turns(&self, compaction_interval), if !compaction_interval.is_zero() => Ok(never),
        }
    }

    /// Also while this member is well, since the cluster may have been reset behind its back.
    async fn watch_for_removal(&self, is_well: &AtomicBool) -> Result<Infallible, Error> {
        loop {
            sleep(if is_well.load(Ordering::Relaxed) { CHORE_INTERVAL } else { HEALTH_INTERVAL }).await;
            if let Some(record) = self.home.load_record()? {
                self.check_not_removed(&record).await?;
            }
        }
    }

    /// A client keeps the certificate that it was made with, so none is kept past a failure.
    async fn local(&self) -> Result<Member, Error> {
        let root = self.root();
        root.reach(&root.endpoints[0]).await
    }

    async fn watch_health(&self, is_well: &AtomicBool) -> Result<Infallible, Error> {
        let mut local = self.local().await?;
        loop {
            let is_well_now = local.is_well().await;
            is_well.store(is_well_now, Ordering::Relaxed);
            if !is_well_now {
                local = self.local().await.unwrap_or(local);
            } else if let Err(error) = self.remember_peers(&local).await {
                debug!(%error, "cannot note etcd's members");
            }
            sleep(HEALTH_INTERVAL).await;
        }
    }

    pub(crate) async fn remember_peers(&self, through: &Member) -> Result<Vec<String>, Error> {
        let Some(record) = self.home.load_record()? else { return Ok(Vec::new()) };
        let others =
            membership::seats(through).await?.into_iter().filter(|seat| seat.name != record.name && !seat.is_learner);
        let peers: Vec<String> = others.filter_map(|seat| seat.client_url).collect();
        self.home.save_record(&Record { peers: peers.clone(), ..record })?;
        Ok(peers)
    }

    async fn do_chores(&self) -> Infallible {
        let mut silent_learner = None;
        loop {
            sleep(CHORE_INTERVAL).await;
            let Ok(local) = &self.local().await else { continue };
            for outcome in [make_room(local).await, self.drop_abandoned_learner(local, &mut silent_learner).await] {
                // Whatever keeps these from working is reported by those who need etcd.
                outcome.unwrap_or_else(|error| debug!(%error, "cannot look after etcd"));
            }
        }
    }

    async fn drop_abandoned_learner(&self, local: &Member, silent: &mut Option<(u64, Instant)>) -> Result<(), Error> {
        let has_learner = membership::seats(local).await?.iter().any(|seat| seat.is_learner);
        let all = if has_learner { membership::survey(&self.root(), local).await? } else { Vec::new() };
        let found = all.iter().find(|(seat, is_well)| seat.is_learner && !is_well).map(|(seat, _)| seat.id);
        *silent = found.map(|id| silent.filter(|(known, _)| *known == id).unwrap_or((id, Instant::now())));
        if let Some((id, _)) = silent.filter(|(_, since)| since.elapsed() >= LEARNER_PATIENCE) {
            membership::remove(&self.root(), local, |seat| seat.id == id && seat.is_learner).await?;
        }
        Ok(())
    }
}

/// As kube-apiserver does: compacts to the revision of one interval ago, unless another server has had this turn.
async fn compact_in_turns(managed: &Managed, interval: Duration) -> Infallible {
    let look = async || {
        let local = managed.local().await?;
        Ok::<_, Error>((local.get(COMPACT_KEY.as_bytes()).await?.map_or(0, |(_, at)| at), local.revision().await?))
    };
    loop {
        let before = look().await;
        sleep(interval).await;
        let turn = async {
            let ((marked_at, revision), local) = (before?, managed.local().await?);
            if local.put_if(COMPACT_KEY.as_bytes(), marked_at, revision.to_string().into()).await? {
                local.compact(revision).await?;
            }
            Ok::<(), Error>(())
        };
        turn.await.unwrap_or_else(|error| debug!(%error, "cannot compact etcd"));
    }
}

impl Member {
    /// Frees the space of what was compacted. A member pauses meanwhile, so those of a cluster take turns.
    pub async fn defragment_in_turn(&self) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.exclusively(BULK_TIMEOUT, self.ask_within(BULK_TIMEOUT, "defragment", client.defragment())).await.map(drop)
    }
}

async fn make_room(local: &Member) -> Result<(), Error> {
    const STEP: &str = "make room";
    let client = || local.client.clone();
    let status = async || local.ask(STEP, client().status()).await;
    let found = status().await?;
    if !found.errors().iter().any(|error| error.contains("NOSPACE")) {
        let is_due = is_worth_defragmenting(found.db_size(), found.raft_used_db_size(), false);
        return if is_due { local.defragment_in_turn().await } else { Ok(()) };
    }

    // Nothing can be written now, not even a lock or the marker, and all history is given up.
    let revision = local.revision().await?;
    local.compact(revision).await?;
    let found = status().await?;
    if is_worth_defragmenting(found.db_size(), found.raft_used_db_size(), true) {
        local.ask_within(BULK_TIMEOUT, STEP, client().defragment()).await?;
    }
    let found = status().await?;
    if found.db_size() > found.db_size_quota() / 10 * 9 {
        warn!(bytes = found.db_size(), "etcd is full; delete objects, or raise --etcd-arg quota-backend-bytes");
        return Ok(());
    }
    let mut own = AlarmOptions::new();
    own.with_member(found.header().map_or(0, |header| header.member_id()));
    local.ask(STEP, client().alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(own))).await?;
    local.ask(STEP, client().put(COMPACT_KEY, revision.to_string(), None)).await?;
    info!("etcd has room again, and writes resume");
    Ok(())
}
