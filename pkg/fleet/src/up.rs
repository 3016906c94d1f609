//! `coracle up`: observes, plans and acts until nothing is left to do.

use std::io::{self, Write};
use std::time::Duration;

use coracle_bundle::Release;
use coracle_workflow::Cause;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::act::Actor;
use crate::file::{ClusterFile, Node};
use crate::fleet::{ANSWER, Fleet, Link, Machine, all_of, in_parallel};
use crate::model::{Health, World};
use crate::plan::{Action, Next, forecast, plan};
use crate::protocol::{Request, View};
use crate::render::{self, Files};
use crate::session::harmless;
use crate::survey::{Survey, serves_api};
use crate::{Options, kubeconfig};

const POLL: Duration = Duration::from_secs(1);
/// How long a host that runs may take to be healthy, before the run ends without it.
const SETTLING: Duration = Duration::from_secs(90);
/// An action that is planned more often than this in a row has no effect.
const REPEATS: usize = 3;
const KNOCK: Duration = Duration::from_secs(3);

pub async fn up(file: &ClusterFile, options: &Options) -> Result<(), Cause> {
    let addons = tokio::task::block_in_place(|| {
        file.addons.iter().map(|addon| Ok((addon.name.clone(), addon.load()?))).collect::<Result<Files, String>>()
    })?;
    let mut fleet = Fleet::new(file, options)?;

    let outcome = Run { fleet: &mut fleet, addons }.converge().await;
    fleet.close().await;
    let (summary, held) = outcome?;
    write!(io::stdout(), "{summary}")?;
    if held.is_empty() {
        Ok(())
    } else {
        Err(format!("the cluster is not as the file says:\n{}", held.join("\n")).into())
    }
}

struct Run<'f, 'a> {
    fleet: &'f mut Fleet<'a>,
    addons: Files,
}

impl Run<'_, '_> {
    /// Gives what to tell the user, and what is left undone.
    async fn converge(mut self) -> Result<(String, Vec<String>), Cause> {
        self.fleet.connect(true).await?;
        self.check_hosts().await?;
        let (mut last, mut repeats, mut since) = (Vec::<Action>::new(), 0, Instant::now());
        let mut server = None;
        loop {
            let survey = Survey::take(self.fleet, &self.addons).await;
            let departed = self.reach_departed(survey.view.as_ref()).await?;
            if !departed.is_empty() {
                self.admit(departed).await?;
                continue;
            }
            let (world, limit) = (survey.world(), self.fleet.options.limit);
            let is_upgrading =
                self.fleet.machines.iter().filter_map(Machine::open).any(|(_, report)| report.is_upgrading);
            let is_settling = world.hosts.iter().any(|host| {
                host.is(|found| found.health == Health::Unwell || (world.is_voter(host) && !host.is_in_sync()))
            });
            match plan(&world) {
                Next::Refuse(reason) => return Err(self.explain_refusal(&reason)),
                _ if self.fleet.options.is_dry_run => return Ok(render_forecast(world)),
                _ if is_upgrading && since.elapsed() < limit => sleep(POLL).await,
                Next::Rest(held) if !held.is_empty() && is_settling && since.elapsed() < SETTLING.min(limit) => {
                    sleep(POLL).await
                }
                Next::Rest(held) => {
                    let server = self.save_kubeconfig(true).await?;
                    return Ok((self.summarize(server, !last.is_empty(), held.is_empty()), held));
                }
                Next::Do(actions) => {
                    // Early, since the remedy for a failure may be a kubectl command.
                    if server.is_none() {
                        server = self.save_kubeconfig(false).await?;
                    }
                    repeats = if actions == last { repeats + 1 } else { 1 };
                    if repeats > REPEATS {
                        let Action { host, .. } = &actions[0];
                        return Err(format!(
                            "{host}: {} has no lasting effect; see what else changes that host",
                            actions[0].title(&world)
                        )
                        .into());
                    }
                    let act = async |action| {
                        let actor = Actor { survey: &survey, world: &world, action };
                        self.fleet.board.job(&action.host, action.title(&world), limit, actor.run()).await
                    };
                    all_of(in_parallel(actions.iter().map(act)).await)?;
                    (last, since) = (actions, Instant::now());
                }
            }
            self.fleet.inspect().await;
        }
    }

    async fn check_hosts(&self) -> Result<(), Cause> {
        let fleet = &*self.fleet;
        let check =
            async |node: &Node| {
                let Some((session, report)) = fleet.machine(&node.name) else { return Ok(()) };
                if report.record.is_some() {
                    return report
                        .release
                        .check_step_to(&Release::own())
                        .map_err(|problem| format!("{}: {problem}", node.name));
                }
                let request = Request::Preflight {
                    is_server: node.stack.is_server(),
                    settings: render::for_preflight(fleet.file, node),
                    ip: node.ip(),
                };
                let mut warnings: Vec<String> =
                    fleet.board.job(&node.name, "checking the machine", ANSWER, session.call(request)).await?;
                warnings.extend(report.lacks_init.then(|| {
                    "it runs neither systemd nor OpenRC, so only `coracle up` will start Coracle again".into()
                }));
                warnings
                    .iter()
                    .for_each(|warning| fleet.board.say(&format!("{}: warning: {}", node.name, harmless(warning))));
                Ok(())
            };
        all_of(in_parallel(fleet.file.nodes.iter().map(check)).await)
    }

    /// The hosts that the cluster knows and the file has dropped, but for those that we have already tried.
    async fn reach_departed(&self, view: Option<&View>) -> Result<Vec<Machine>, Cause> {
        let fleet = &*self.fleet;
        let new = fleet.strangers(view)?;
        let reach =
            async |(name, entry): (&String, &crate::protocol::Entry)| match entry.contact.checked(&fleet.file.login) {
                Some(contact) => fleet.reach(name, &contact, false).await,
                None => Machine { name: name.clone(), link: Link::Unreachable },
            };
        Ok(in_parallel(new.into_iter().map(reach)).await)
    }

    async fn admit(&mut self, departed: Vec<Machine>) -> Result<(), Cause> {
        for mut machine in departed {
            let is_ours = |record: &crate::protocol::Record| {
                (&record.cluster, &record.node) == (&self.fleet.cluster, &machine.name)
            };
            // The address may have passed to another machine, which is none of our business.
            if machine.open().is_some_and(|(_, report)| !report.record.as_ref().is_some_and(is_ours)) {
                machine.link = Link::Unneeded;
            }
            let name = machine.name.clone();
            self.fleet.machines.push(machine);
            self.fleet.lock(&name).await?;
        }
        Ok(())
    }

    fn explain_refusal(&self, reason: &str) -> Cause {
        let fresh = format!(
            "to start a new cluster, run `coracle remove` and delete {}",
            kubeconfig::path(self.fleet.file).display()
        );
        format!("{reason}; keep one of the present ones until the new ones have joined, or {fresh}").into()
    }

    /// Gives the URL that it has. The present one stays if it answers.
    async fn save_kubeconfig(&self, warns: bool) -> Result<Option<String>, Cause> {
        let (fleet, mut choices) = (&*self.fleet, Vec::new());
        for node in fleet.file.nodes.iter().filter(|node| node.stack.control_plane) {
            let Some((session, _)) = fleet.machine(&node.name).filter(|(_, report)| serves_api(report)) else {
                continue;
            };
            let addresses = [&node.contact.address, node.cluster_address()];
            choices.extend(addresses.map(|address| {
                (render::url(fleet.file, node, address), (address, render::port(fleet.file, node)), session)
            }));
        }
        choices.sort_by_key(|(url, ..)| fleet.kubeconfig.as_ref().is_none_or(|found| found.server != *url));
        let answers =
            futures::future::join_all(choices.iter().map(|(_, place, _)| timeout(KNOCK, TcpStream::connect(*place))))
                .await;
        let answering = answers.iter().position(|answer| matches!(answer, Ok(Ok(_))));
        let Some((url, _, session)) = choices.get(answering.unwrap_or(0)) else { return Ok(None) };
        if warns && answering.is_none() {
            fleet
                .board
                .say(&format!("warning: no server answers from here; to use the kubeconfig, open the way to {url}"));
        }
        kubeconfig::save(
            fleet.file,
            &fleet.cluster,
            url,
            &timeout(ANSWER, session.call::<String>(Request::Kubeconfig)).await??,
        )?;
        Ok(Some(url.clone()))
    }

    fn summarize(&self, server: Option<String>, has_acted: bool, is_complete: bool) -> String {
        let path = kubeconfig::path(self.fleet.file);
        let verdict = match (is_complete, has_acted) {
            (true, true) => "The cluster is up.\n",
            (true, false) => "Nothing to do.\n",
            (false, _) => "",
        };
        verdict.to_owned()
            + &server.map(|url| format!("The kubeconfig is {}, for {url}.\n", path.display())).unwrap_or_default()
    }
}

fn render_forecast(world: World) -> (String, Vec<String>) {
    let (actions, end) = forecast(world);
    let held = match end {
        Next::Rest(held) => held,
        Next::Refuse(reason) => vec![reason],
        Next::Do(_) => vec!["the plan does not end, which is a bug in Coracle".to_owned()],
    };
    let lines = String::from_iter(actions.iter().map(|(action, title)| format!("{}: {title}\n", action.host)));
    (if lines.is_empty() && held.is_empty() { "Nothing to do.\n".into() } else { lines }, held)
}
