//! The hosts of one run, and the connections to them.

use std::time::Duration;

use coracle_bundle::Release;
use coracle_workflow::{Cause, Report as Shown, step};
use futures::StreamExt;

use crate::binaries::Binaries;
use crate::file::{ClusterFile, DEFAULT_NAME};
use crate::kubeconfig::{self, Existing};
use crate::progress::Board;
use crate::protocol::{Entry, Report, Request, View};
use crate::session::{Probe, Session};
use crate::ssh::{Contact, Route};
use crate::{Options, identity};

/// sshd begins to drop connections at 10 that have not logged in, and all of them may pass one bastion.
const AT_ONCE: usize = 8;
/// For a host to tell how it is.
pub const ANSWER: Duration = Duration::from_secs(90);

pub async fn in_parallel<T>(all: impl IntoIterator<Item: Future<Output = T>>) -> Vec<T> {
    futures::stream::iter(all).buffered(AT_ONCE).collect().await
}

/// Fails with every one of them.
pub fn all_of<T>(outcomes: Vec<Result<T, String>>) -> Result<(), Cause> {
    let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    if errors.is_empty() { Ok(()) } else { Err(errors.join("\n").into()) }
}

pub enum Link {
    Unreachable,
    /// It has nothing of this cluster, and we have nothing to give it.
    Unneeded,
    Open(Box<(Session, Report)>),
}

pub struct Machine {
    pub name: String,
    pub link: Link,
}

impl Machine {
    pub fn open(&self) -> Option<(&Session, &Report)> {
        if let Link::Open(open) = &self.link { Some((&open.0, &open.1)) } else { None }
    }
}

pub struct Fleet<'a> {
    pub file: &'a ClusterFile,
    pub options: &'a Options,
    pub board: Board,
    pub binaries: Binaries<'a>,
    pub kubeconfig: Option<Existing>,
    pub machines: Vec<Machine>,
    /// The cluster's ID, which is new if it has none.
    pub cluster: String,
    /// Names this run to another.
    holder: String,
}

impl<'a> Fleet<'a> {
    pub fn new(file: &'a ClusterFile, options: &'a Options) -> Result<Self, Cause> {
        Ok(Self {
            file,
            options,
            board: Board::default(),
            binaries: Binaries::load(options.from.as_deref())?,
            kubeconfig: kubeconfig::load(file)?,
            machines: Vec::new(),
            cluster: coracle_pki::random_hex::<8>()?,
            holder: format!("process {} on {}", std::process::id(), coracle_host::kernel::hostname()),
        })
    }

    pub fn machine(&self, name: &str) -> Option<(&Session, &Report)> {
        self.machines.iter().find(|machine| machine.name == name)?.open()
    }

    /// A host that fails is reported here. Unless it `may_install`, a bare one gets no session.
    pub async fn reach(&self, name: &str, contact: &Contact, may_install: bool) -> Machine {
        let work = async {
            let route = if self.file.is_local && self.file.node(name).is_some() {
                Route::default()
            } else {
                Route::to(contact, self.file.bastion.as_ref())?
            };
            let probe = Probe::run(route).await?;
            if !probe.is_begun && !may_install {
                return Ok(Link::Unneeded);
            }
            let is_new = !probe.is_begun;
            let session = probe.open(&self.binaries).await?;
            let report: Report = session.call(Request::Inspect).await?;
            if is_new && !report.is_occupied && report.release != Release::own() {
                return Err(
                    format!("the binary for it is {}, not {}; correct --from", report.release, Release::own()).into()
                );
            }
            Ok(Link::Open((session, report).into()))
        };
        let link = self.board.job(name, "connecting", self.options.limit, work).await;
        Machine {
            name: name.to_owned(),
            link: link.inspect_err(|error| self.board.say(error)).unwrap_or(Link::Unreachable),
        }
    }

    /// Connects to the file's hosts, refuses those of other clusters, and keeps other runs out.
    pub async fn connect(&mut self, may_install: bool) -> Result<(), Cause> {
        self.machines =
            in_parallel(self.file.nodes.iter().map(|node| self.reach(&node.name, &node.contact, may_install))).await;
        self.identify()?;
        let mut names = Vec::from_iter(self.file.nodes.iter().map(|node| (!node.stack.is_server(), &node.name)));
        // In one order, so that of two runs one gets them all.
        names.sort();
        for (_, name) in names {
            self.lock(name).await?;
        }
        // Until now, another run may have been at work.
        self.inspect().await;
        self.identify()
    }

    fn identify(&mut self) -> Result<(), Cause> {
        let reports =
            Vec::from_iter(self.machines.iter().filter_map(|machine| Some((&*machine.name, machine.open()?.1))));
        let known = self.kubeconfig.as_ref().map(|found| &*found.cluster);
        let found = identity::plan_cluster(&self.file.name, known, &reports)
            .map_err(|refusals| refusals.join("\n") + "\nNothing was changed.")?;
        self.cluster = found.unwrap_or(std::mem::take(&mut self.cluster));
        Ok(())
    }

    /// The cluster's nodes that this run does not know. They may show that a wrong address has led to another cluster.
    pub fn strangers<'v>(&self, view: Option<&'v View>) -> Result<Vec<(&'v String, &'v Entry)>, Cause> {
        let roster = view.into_iter().flat_map(|view| &view.roster);
        let all = Vec::from_iter(roster.filter(|(name, _)| self.machines.iter().all(|machine| machine.name != **name)));
        if all.is_empty() || self.options.adopts || self.kubeconfig.is_some() || self.file.name != DEFAULT_NAME {
            return Ok(all);
        }
        let names = Vec::from_iter(all.iter().map(|(name, _)| name.as_str())).join(", ");
        let remedy = "if that is the cluster that you mean, add --adopt";
        Err(format!("these hosts' cluster also has {names}, and its kubeconfig is not beside the file; {remedy}")
            .into())
    }

    pub async fn lock(&self, name: &str) -> Result<(), Cause> {
        let Some((session, _)) = self.machine(name).filter(|_| !self.options.is_dry_run) else { return Ok(()) };
        let ask = async {
            tokio::time::timeout(ANSWER, session.call::<Option<String>>(Request::Lock { holder: self.holder.clone() }))
                .await?
        };
        match step("taking the lock", ask).await.map_err(|error| format!("{name}: {}", Shown(&error)))? {
            None => Ok(()),
            Some(holder) if holder == self.holder => {
                Err(format!("{name} is the same machine as another node; list each machine once").into())
            }
            Some(holder) => {
                Err(format!("{name}: another run, {}, is at work there; wait for it to end", holder.escape_debug())
                    .into())
            }
        }
    }

    /// Asks every host how it is now.
    pub async fn inspect(&mut self) {
        let board = &self.board;
        let inspect = async |machine: &mut Machine| {
            let Link::Open(open) = &mut machine.link else { return };
            match async { tokio::time::timeout(ANSWER, open.0.call(Request::Inspect)).await? }.await {
                Ok(report) => open.1 = report,
                Err(error) => {
                    board.say(&format!("{}: looking at it failed: {}", machine.name, Shown(&*error)));
                    machine.link = Link::Unreachable;
                }
            }
        };
        futures::future::join_all(self.machines.iter_mut().map(inspect)).await;
    }

    pub async fn close(self) {
        self.board.finish();
        let sessions = self
            .machines
            .into_iter()
            .filter_map(|machine| if let Link::Open(open) = machine.link { Some(open.0.close()) } else { None });
        futures::future::join_all(sessions).await;
    }
}
