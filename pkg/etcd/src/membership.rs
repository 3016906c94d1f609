//! Who is a member, and the changes to that.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, MemberAddOptions, PutOptions, Txn, TxnOp};
use futures::future::join_all;
use tracing::info;

use crate::home::node_of;
use crate::{Error, Member, Target};

const LOCK_KEY: &str = "/coracle/etcd-lock";
const CHANGE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct Seat {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub peer_url: String,
    pub client_url: Option<String>,
    pub is_learner: bool,
}

impl Seat {
    pub fn node(&self) -> &str {
        node_of(&self.name)
    }
}

impl Member {
    /// The client URLs of the voters.
    pub async fn client_urls(&self) -> Result<Vec<String>, Error> {
        Ok(seats(self).await?.into_iter().filter(|seat| !seat.is_learner).filter_map(|seat| seat.client_url).collect())
    }

    /// Whether it answers and has a leader.
    pub(crate) async fn is_well(&self) -> bool {
        let mut client = self.client.clone();
        self.ask_within(Duration::from_secs(2), "get the status", client.status())
            .await
            .is_ok_and(|status| status.leader() != 0)
    }

    /// Runs `work` unless another server is running some. A holder that dies keeps the lock for `longest`.
    pub(crate) async fn exclusively<T>(
        &self,
        longest: Duration,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        const STEP: &str = "take the lock";
        let lease = self.ask(STEP, self.client.clone().lease_grant(longest.as_secs().cast_signed(), None)).await?.id();
        let put = TxnOp::put(LOCK_KEY, "", Some(PutOptions::new().with_lease(lease)));
        let take = Txn::new().when([Compare::version(LOCK_KEY, CompareOp::Equal, 0)]).and_then([put]);
        let outcome = if self.ask(STEP, self.client.clone().txn(take)).await?.succeeded() {
            work.await
        } else {
            Err(Error::Busy)
        };
        // It ends by itself otherwise.
        let _ = self.ask(STEP, self.client.clone().lease_revoke(lease)).await;
        outcome
    }
}

/// As this member knows them, which after a read with a quorum is as they are.
pub async fn seats(member: &Member) -> Result<Vec<Seat>, Error> {
    let list = member.ask("list the members", member.client.clone().member_list()).await?;
    let seat = |found: &etcd_client::Member| Seat {
        id: found.id(),
        name: found.name().to_owned(),
        peer_url: found.peer_urls().first().cloned().unwrap_or_default(),
        client_url: found.client_urls().first().cloned(),
        is_learner: found.is_learner(),
    };
    Ok(list.members().iter().map(seat).collect())
}

/// Each member, and whether it is well. It needs no quorum.
pub async fn survey(root: &Target, through: &Member) -> Result<Vec<(Seat, bool)>, Error> {
    let check = |seat: Seat| async move {
        let is_well = async { Some(root.reach(seat.client_url.as_ref()?).await.ok()?.is_well().await) }.await;
        (seat, is_well == Some(true))
    };
    Ok(join_all(seats(through).await?.into_iter().map(check)).await)
}

#[derive(Debug, PartialEq)]
pub(crate) enum JoinStep {
    Add,
    Start,
    /// This address's earlier member, whose data is gone. Raft cannot take back a member that has forgotten its votes.
    Remove(u64),
    Refuse(String),
}

pub(crate) fn plan_join(seats: &[Seat], name: &str, peer_url: &str, has_data: bool) -> JoinStep {
    match seats.iter().find(|seat| seat.peer_url == peer_url) {
        Some(seat) if seat.name.is_empty() || (has_data && seat.name == name) => JoinStep::Start,
        Some(seat) => JoinStep::Remove(seat.id),
        None => seats
            .iter()
            .find(|seat| seat.node() == node_of(name))
            .map_or(JoinStep::Add, |seat| JoinStep::Refuse(seat.name.clone())),
    }
}

pub(crate) fn render_cluster(seats: &[Seat], name: &str, peer_url: &str) -> String {
    let entry = |seat: &Seat| match seat.peer_url == peer_url {
        true => format!("{name}={peer_url}"),
        false => format!("{:x}={}", seat.id, seat.peer_url),
    };
    seats.iter().map(entry).collect::<Vec<_>>().join(",")
}

/// etcd admits one learner at a time, and only while all members are connected.
pub(crate) async fn add_learner(peer: &Member, peer_url: &str) -> Result<(), Error> {
    let (mut client, options) = (peer.client.clone(), MemberAddOptions::new().with_is_learner());
    peer.exclusively(CHANGE_TIME, peer.ask("add a learner", client.member_add([peer_url], Some(options))))
        .await
        .map(drop)
}

#[derive(Debug, PartialEq)]
pub enum Removal {
    Removed,
    NoMember,
    /// It stays, since it is the cluster.
    OnlyMember,
}

pub fn plan_removal(all: &[(Seat, bool)], leaving: &Seat) -> Result<Removal, Error> {
    let others = || all.iter().filter(|(seat, _)| !seat.is_learner && seat.id != leaving.id);
    match (others().filter(|(_, is_well)| *is_well).count(), others().count()) {
        (_, 0) => Ok(Removal::OnlyMember),
        (healthy, left) if healthy > left / 2 => Ok(Removal::Removed),
        (healthy, left) => Err(Error::WouldLoseQuorum { member: leaving.name.clone(), healthy, left }),
    }
}

pub(crate) async fn remove(
    root: &Target,
    through: &Member,
    is_leaving: impl Fn(&Seat) -> bool,
) -> Result<Removal, Error> {
    through.revision().await?;
    if !seats(through).await?.iter().any(&is_leaving) {
        return Ok(Removal::NoMember);
    }
    let change = async {
        let all = survey(root, through).await?;
        let Some((leaving, _)) = all.iter().find(|(seat, _)| is_leaving(seat)) else { return Ok(Removal::NoMember) };
        let removal = plan_removal(&all, leaving)?;
        if removal == Removal::Removed {
            through.ask("remove a member", through.client.clone().member_remove(leaving.id)).await?;
            info!(member = leaving.name, address = leaving.peer_url, "removed an etcd member");
        }
        Ok(removal)
    };
    through.exclusively(CHANGE_TIME, change).await
}

/// Removes the member on the node of this name, unless that would cost the quorum.
pub async fn remove_node(root: &Target, node: &str) -> Result<Removal, Error> {
    let local = root.connect(Duration::ZERO).await?;
    // A member that removes itself is gone before it can give the lock back.
    let others = seats(&local).await?.into_iter().filter(|seat| seat.node() != node).filter_map(|seat| seat.client_url);
    let through = root.at(others.collect()).connect(Duration::ZERO).await.unwrap_or(local);
    remove(root, &through, |seat| !seat.name.is_empty() && seat.node() == node).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(id: u64, name: &str, peer_url: &str) -> Seat {
        Seat { id, name: name.into(), peer_url: peer_url.into(), ..Seat::default() }
    }

    #[test]
    fn a_join_goes_on_from_wherever_it_stopped() {
        let check = |own: Option<(&str, &str)>, has_data| {
            let seats =
                Vec::from_iter([seat(1, "a-1", "A")].into_iter().chain(own.map(|(name, url)| seat(2, name, url))));
            plan_join(&seats, "b-b-2", "B", has_data)
        };
        assert_eq!([check(None, false), check(None, true)], [JoinStep::Add, JoinStep::Add]);
        assert_eq!(
            [check(Some(("", "B")), false), check(Some(("b-b-2", "B")), true)],
            [JoinStep::Start, JoinStep::Start]
        );
        assert_eq!(
            [check(Some(("b-b-2", "B")), false), check(Some(("b-b-1", "B")), true)],
            [JoinStep::Remove(2), JoinStep::Remove(2)]
        );
        assert_eq!(check(Some(("b-b-1", "C")), false), JoinStep::Refuse("b-b-1".into()));
    }

    #[test]
    fn a_removal_must_leave_a_quorum() {
        let check = |health: &[bool]| {
            let all: Vec<_> = (0..).zip(health).map(|(id, &is_well)| (seat(id, "", ""), is_well)).collect();
            plan_removal(&all, &all[0].0).ok()
        };
        assert_eq!(check(&[true]), Some(Removal::OnlyMember));
        assert_eq!(
            [check(&[true, true]), check(&[false, true, true])],
            [Some(Removal::Removed), Some(Removal::Removed)]
        );
        assert_eq!([check(&[true, true, false]), check(&[true, true, true, false, false])], [None, None]);
    }
}
