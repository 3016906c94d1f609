//! Starts one process.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use coracle_host::files::At;
use coracle_host::privileges;
use coracle_host::process::{Process, Unkillable};
use tokio::process::Child;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::record::Record;
use crate::{Error, Lifetime, Options, Program, output};

/// How long an ended process's output may take to arrive. A grandchild can hold the pipe open for ever.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

type Request = (Command, oneshot::Sender<io::Result<Child>>);

/// The kernel kills our children when the *thread* that spawned them ends, so one permanent thread spawns them all.
#[derive(Clone)]
pub struct Launcher {
    options: Arc<Options>,
    /// Holds at most one request per program.
    requests: mpsc::Sender<Request>,
}

impl Launcher {
    pub fn new(options: Options) -> io::Result<Self> {
        let (requests, queue) = mpsc::channel::<Request>();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("launcher".into()).spawn(move || {
            let _context = runtime.enter();
            for (command, reply) in queue {
                let _ = reply.send(tokio::process::Command::from(command).spawn());
            }
        })?;
        Ok(Self { options: Arc::new(options), requests })
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn records<'a>(&'a self, program: &'a Program) -> &'a Path {
        match &program.lifetime {
            Lifetime::Ours => &self.options.records,
            Lifetime::Lasting { records, .. } => records,
        }
    }

    pub fn log_path(&self, program: &Program) -> PathBuf {
        self.options.logs.join(format!("{}.log", program.name))
    }

    pub async fn adopt_or_launch(&self, program: &Program) -> Result<Running, Error> {
        if let Some(record) = Record::load(&Record::path(self.records(program), program.name))
            && record.process.is_alive()
        {
            if matches!(&program.lifetime, Lifetime::Lasting { version, .. } if record.version.as_ref() == Some(version))
            {
                debug!(component = program.name, pid = record.process.pid, "adopted");
                return Ok(Running {
                    process: Some(record.process),
                    child: None,
                    log: self.log_path(program),
                    drained: None,
                });
            }
            record.process.stop(self.options.stop_grace).await?;
        }
        self.launch(program).await
    }

    pub async fn launch(&self, program: &Program) -> Result<Running, Error> {
        let failed = |source| Error::Spawn { name: program.name, path: program.path.clone(), source };
        let log = self.log_path(program);
        let mut command = Command::new(&program.path);
        command.args(&program.args).env_clear().envs(&self.options.environment).stdin(Stdio::null());
        command.envs(program.variables.clone());
        privileges::leave_terminal(&mut command);
        let (sink, drained) = match program.lifetime {
            Lifetime::Ours => {
                privileges::die_with_parent(&mut command);
                let (reader, writer) = io::pipe().map_err(failed)?;
                (writer.into(), Some(output::copy_to_log(program.name, reader, log.clone()).map_err(failed)?))
            }
            // A pipe would break when we end.
            Lifetime::Lasting { .. } => (
                std::os::fd::OwnedFd::from(File::options().create(true).append(true).open(&log).at("open", &log)?),
                None,
            ),
        };
        command.stdout(sink.try_clone().map_err(failed)?).stderr(sink);

        debug!(component = program.name, "launching");
        let (reply, spawned) = oneshot::channel();
        let _ = self.requests.send((command, reply));
        let child = spawned.await.map_err(io::Error::other).flatten().map_err(failed)?;
        let process = child.id().and_then(Process::find);
        // A full disk must not keep a program from running.
        if let Some(process) = &process
            && let Err(error) = Record::save(self.records(program), program, process)
        {
            warn!(component = program.name, %error, cause = %error.source, "cannot record a process");
        }
        Ok(Running { process, child: Some(child), log, drained })
    }
}

pub struct Running {
    /// `None` if it ended at once.
    pub process: Option<Process>,
    /// `None` if it was adopted.
    child: Option<Child>,
    log: PathBuf,
    drained: Option<oneshot::Receiver<String>>,
}

pub struct Ending {
    pub status: String,
    pub last_words: String,
}

impl Ending {
    pub fn unlaunched(error: &Error) -> Self {
        let cause = std::error::Error::source(error).map(ToString::to_string);
        Self { status: error.to_string(), last_words: cause.unwrap_or_default() }
    }
}

impl Running {
    /// Can be cancelled and called again.
    pub async fn ended(&mut self) -> Ending {
        let status = match (&mut self.child, &self.process) {
            (Some(child), _) => child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string()),
            (None, process) => {
                if let Some(process) = process {
                    process.exited().await;
                }
                "status unknown".to_owned()
            }
        };
        let piped = match self.drained.take() {
            Some(drained) => timeout(DRAIN_DEADLINE, drained).await.ok().and_then(Result::ok),
            None => None,
        };
        Ending { status, last_words: piped.unwrap_or_else(|| output::load_last_words(&self.log)) }
    }

    pub async fn stop(mut self, grace: Duration) -> Result<(), Unkillable> {
        if let Some(process) = &self.process {
            process.stop(grace).await?;
        }
        self.ended().await;
        Ok(())
    }
}
