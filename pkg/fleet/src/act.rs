//! Carries out one action. All choices but that of a server to ask have been made.

use std::time::Duration;

use coracle_bundle::Release;
use coracle_workflow::{Cause, step, wait_for};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::file::Node;
use crate::marks::Marks;
use crate::model::{Host, Stack, World};
use crate::plan::{Action, Task};
use crate::protocol::{Drain, Entry, FORMAT, JOINING, Record, Report, Request, STEADY, Setup};
use crate::render;
use crate::session::{Session, harmless};
use crate::survey::{Survey, check_addons, serves_api};

const POLL: Duration = Duration::from_millis(500);
/// An init system starts a service again well within this.
const ABSENCE: Duration = Duration::from_secs(20);
/// An add-on is tried again with growing pauses, and may wait for another's definitions.
const ADDON_PATIENCE: Duration = Duration::from_secs(90);

pub struct Actor<'a> {
    pub survey: &'a Survey<'a>,
    pub world: &'a World,
    pub action: &'a Action,
}

impl Actor<'_> {
    fn name(&self) -> String {
        self.action.host.clone()
    }

    fn own(&self) -> Result<(&Session, &Report), Cause> {
        Ok(self.survey.fleet.machine(&self.action.host).ok_or("it cannot be reached")?)
    }

    fn node(&self) -> Result<&Node, Cause> {
        Ok(self.survey.fleet.file.node(&self.action.host).ok_or("it is not in the file")?)
    }

    /// The best of the servers that pass the test: a healthy one that stays, and not this host.
    fn server(&self, test: impl Fn(&Host, &Report) -> bool) -> Option<(&Host, &Session)> {
        let open = self.world.hosts.iter().filter_map(|host| Some((host, self.survey.fleet.machine(&host.name)?)));
        let fit = open.filter(|(host, (_, report))| test(host, report) && self.survey.ousted_member(report).is_none());
        let rank = |host: &Host| {
            (
                !host.is_well(),
                host.name == self.action.host,
                !host.stack().control_plane,
                !host.wants(|wanted| wanted.control_plane),
            )
        };
        fit.min_by_key(|(host, _)| rank(host)).map(|(host, (session, _))| (host, session))
    }

    async fn ask_api<T: DeserializeOwned>(&self, request: Request) -> Result<T, Cause> {
        self.server(|_, report| serves_api(report)).ok_or("no API server answers")?.1.call(request).await
    }

    fn entry(&self, marks: Marks) -> Result<Entry, Cause> {
        Ok(Entry { format: FORMAT, contact: self.node()?.contact.public(), marks })
    }

    fn marks_before(&self) -> Marks {
        let entry = self.survey.view.as_ref().and_then(|view| view.roster.get(&self.action.host));
        entry.map(|entry| entry.marks.clone()).unwrap_or_default()
    }

    pub async fn run(&self) -> Result<(), Cause> {
        let (node, fleet) = (self.name(), self.survey.fleet);
        match self.action.task {
            Task::Found(stack) => self.configure(stack, Some(render::founding(fleet.file))).await,
            Task::Configure(stack) => {
                self.while_drained(async { self.configure(stack, self.invitation(stack).await?).await }).await
            }
            Task::Resume => {
                let (session, report) = self.own()?;
                session.call::<()>(Request::Resume).await?;
                self.wait_until_ready(report.record.as_ref().map(|record| record.stack).unwrap_or_default()).await
            }
            Task::Halt => self.own()?.0.call(Request::Halt).await,
            Task::Upgrade => self.while_drained(self.upgrade()).await,
            Task::Enrol => self.ask_api(Request::Enrol { node, entry: self.entry(self.marks_before())? }).await,
            Task::Mark => {
                let (wanted, before) = (self.node()?, self.marks_before());
                self.ask_api(Request::Mark {
                    node,
                    before,
                    entry: self.entry(wanted.marks.clone())?,
                    is_server: wanted.stack.is_server(),
                })
                .await
            }
            Task::Drain => {
                let how = Drain { evicts_unowned: true, deletes_local_data: true, ..fleet.file.strategy.drain };
                self.ask_api(Request::Drain { node, how }).await
            }
            Task::Dismiss => {
                let other = self
                    .server(|host, _| host.is_in_sync() && host.name != node)
                    .ok_or("no other member is in sync")?;
                other.1.call(Request::Dismiss { node }).await
            }
            Task::Wipe => crate::remove::wipe(fleet, &node, false).await,
            Task::Forget => self.ask_api(Request::Forget { node }).await,
            Task::Tidy => {
                let (session, report) = self.own()?;
                session.call(Request::Write(self.survey.plan_tidying(self.node()?, report)?)).await
            }
            Task::AwaitAddons => {
                let session = self.own()?.0;
                let look = || async {
                    check_addons(
                        self.survey.addons,
                        &session.call(Request::View).await.map_err(|error| error.to_string())?,
                    )
                };
                Ok(wait_for("the add-ons", ADDON_PATIENCE.min(fleet.options.limit / 2), look).await?)
            }
        }
    }

    /// If the file asks for that. After a failure the node stays cordoned, until a run finds it well.
    async fn while_drained(&self, work: impl Future<Output = Result<(), Cause>>) -> Result<(), Cause> {
        let strategy = &self.survey.fleet.file.strategy;
        let is_at_work = self.world.host(&self.action.host).is_some_and(|host| host.is_well() && host.node.is_some());
        if !strategy.drains || !is_at_work || !self.node()?.is_worker {
            return work.await;
        }
        step("draining", self.ask_api::<()>(Request::Drain { node: self.name(), how: strategy.drain })).await?;
        work.await?;
        Ok(step("uncordoning", self.ask_api(Request::Uncordon { node: self.name() })).await?)
    }

    /// A token and a server to show it to. A host that only restarts needs none.
    async fn invitation(&self, stack: Stack) -> Result<Option<String>, Cause> {
        let (file, host) = (self.survey.fleet.file, self.world.host(&self.action.host));
        let is_in = host.is_some_and(|host| host.node.is_some() && host.stack() == stack && host.is_well());
        let can_admit = |host: &Host, report: &Report| {
            host.wanted.is_some()
                && host.name != self.action.host
                && (serves_api(report) || (stack.is_server() && host.is_in_sync()))
        };
        let sponsor = self.server(can_admit).and_then(|(host, session)| Some((file.node(&host.name)?, session)));
        let Some((sponsor, session)) = sponsor.filter(|_| !is_in) else { return Ok(None) };
        let token = session.call(Request::Token { is_for_server: stack.is_server() }).await?;
        Ok(Some(render::joining(file, stack, sponsor, token)))
    }

    async fn configure(&self, stack: Stack, invitation: Option<String>) -> Result<(), Cause> {
        let ((session, report), node, fleet) = (self.own()?, self.node()?, self.survey.fleet);
        let mut files = render::lasting(fleet.file, node, stack);
        let started_with = Some(render::digest(&files));
        files.insert(STEADY.into(), render::steady(fleet.file, node, stack));
        files.extend(invitation.map(|text| (JOINING.into(), text)));
        let changes = render::plan_changes(&report.files, files, render::is_lasting);
        let setup = Setup {
            record: Record {
                format: FORMAT,
                cluster: fleet.cluster.clone(),
                cluster_name: fleet.file.name.clone(),
                node: self.name(),
                stack,
                started_with,
            },
            is_forced: self.survey.lacks_node(&node.name, report)
                || changes.keys().any(|name| render::is_lasting(name)),
            discard: self.survey.unlisted(if stack.etcd { &report.member } else { &report.member_with_data }),
            changes,
        };
        step("installing", session.call::<()>(Request::Configure(setup))).await?;
        self.wait_until_ready(stack).await
    }

    async fn wait_until_ready(&self, stack: Stack) -> Result<(), Cause> {
        let needs_api = stack.control_plane || !stack.etcd || self.world.has_api;
        let wait = async {
            let mut seen = Instant::now();
            loop {
                let report: Report = self.own()?.0.call(Request::Inspect).await?;
                if (report.is_ready || !needs_api) && (report.member.is_some() && report.is_in_sync || !stack.etcd) {
                    return Ok::<_, Cause>(());
                } else if let Some(words) = report.last_words {
                    return Err(harmless(&words).into());
                } else if report.is_running {
                    seen = Instant::now();
                } else if seen.elapsed() > ABSENCE {
                    return Err("it has stopped without a word; see its log".into());
                }
                sleep(POLL).await;
            }
        };
        Ok(step("waiting until it is ready", wait).await?)
    }

    async fn upgrade(&self) -> Result<(), Cause> {
        let (session, fleet) = (self.own()?.0, self.survey.fleet);
        let binary = fleet.binaries.ensure(session.architecture).await?;
        // The rest of the time is for the upload, and for a rollback.
        let seconds = fleet.options.limit.as_secs() / 2;
        let request =
            Request::Upgrade { bytes: binary.bytes, digest: binary.digest.clone(), release: Release::own(), seconds };
        session.call_with(request, Some(&binary.path)).await
    }
}
